"""What is measured with coding agents' requests, on the team example."""

import collections
import contextlib
import itertools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from .. import team
from . import measure
from .endpoint import CHAT, Team, first_token
from .measure import Reading

STREAMS, MORE_MB = 200, 300
CONVERSATIONS, TURNS, LARGEST_SHARE = 20, 6, 65
REQUESTS = 20  # in each run, for each median

_LINE = f'{"x" * 90} = "{"y" * 30}"\n'
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def requests(tokens: int) -> dict[str, str]:
    """A prompt of 100 KB, of 20 tools and 41 messages, as each API has it."""
    tools = [{"name": f"tool{number}", "description": _LINE * 7} for number in range(20)]
    roles = itertools.islice(itertools.cycle(("user", "assistant")), 41)
    messages = [{"role": role, "content": _LINE * 15} for role in roles]
    functions = [each | {"parameters": _SCHEMA} for each in tools]
    bodies = {
        CHAT: {
            "messages": messages,
            "tools": [{"type": "function", "function": each} for each in functions],
            "max_tokens": tokens,
        },
        "/v1/messages": {
            "messages": messages,
            "tools": [each | {"input_schema": _SCHEMA} for each in tools],
            "thinking": {"type": "adaptive"},
            "max_tokens": tokens,
        },
        "/v1/responses": {
            "input": messages,
            "tools": [each | {"type": "function"} for each in functions],
            "store": False,
            "max_output_tokens": tokens,
        },
    }
    common = {"model": "chat", "stream": True}
    return {path: json.dumps(common | body) for path, body in bodies.items()}


def latency(pair: Team) -> Reading:
    """The slowest of the three APIs, against the same chat request sent to the engine's port."""
    idle = pair.resident()
    with pair.stack.trying(gateway={"agents": True}):
        measure.up(pair.stack)
    bodies = requests(1)
    with (
        pair.chat_on_the_head_only(),
        contextlib.closing(measure.connect(pair.head, team.PORT)) as gateway,
        contextlib.closing(measure.connect(pair.head, pair.ports["chat"])) as engine,
    ):
        calls = [(engine, CHAT, bodies[CHAT]), *((gateway, *each) for each in bodies.items())]
        rounds = [[first_token(*call) for call in calls] for _ in range(REQUESTS * pair.runs)]
    direct, *through = map(statistics.median, zip(*rounds, strict=True))
    added = {f"{x.split('/')[2]}_ms": ms - direct for x, ms in zip(bodies, through, strict=True)}
    # As many bytes in fewer tokens, so that all the streams fit the two engines' KV caches.
    held = requests(60)["/v1/messages"].replace(" = ", "zzz").replace('\\"', "zz")
    lost, busy = pair.open_streams(team.PORT, held, "/v1/messages", STREAMS)
    measure.up(pair.stack)
    raw = added | {"direct_ms": direct, "more_mb": busy - idle, "lost": lost}
    return Reading(max(added.values()), raw, not lost and busy - idle < MORE_MB)


def affinity(pair: Team) -> Reading:
    """The share of follow-up turns that changed replica. All conversations go on at once."""

    def converse(number: int) -> None:
        messages = [{"role": "system", "content": "You are a coding agent."}]
        with pair.head.network(), team.client(f"http://127.0.0.1:{team.PORT}/v1") as api:
            for turn in range(TURNS):
                messages.append({"role": "user", "content": f"{number} {turn} {_LINE * 40}"})
                # The log tells the conversations apart by the lengths of their answers.
                length = {"max_tokens": 20 + number, "extra_body": {"ignore_eos": True}}
                api.chat.completions.create(model="chat", messages=messages, **length)
                messages.append({"role": "assistant", "content": "Done."})

    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        list(pool.map(converse, range(CONVERSATIONS)))
    time.sleep(1)
    journal = "journalctl -t trtllm-gateway -o cat | grep completion_tokens | tail -n"
    log = pair.head.ssh(f"{journal} {CONVERSATIONS * TURNS}")
    visits = collections.defaultdict(list)
    for line in map(json.loads, log.stdout.splitlines()):
        visits[line["completion_tokens"]].append(line["replica"])
    moves = [a != b for each in visits.values() for a, b in itertools.pairwise(each)]
    ((_, most),) = collections.Counter(each[-1] for each in visits.values()).most_common(1)
    share = 100 * most / CONVERSATIONS
    raw = {"follow_ups": len(moves), "largest_share_percent": share}
    return Reading(100 * statistics.mean(moves), raw, share <= LARGEST_SHARE)
