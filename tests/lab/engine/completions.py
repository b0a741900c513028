"""POST /v1/completions: no chat template and no adapter, so gpt-oss answers in raw harmony."""

import json
import re
from collections.abc import AsyncIterator

from . import model, protocol
from .executor import Executor, Generation
from .host import Json
from .server import Refusal

MARKERS = {
    "<|return|>": 200002,
    "<|constrain|>": 200003,
    "<|channel|>": 200005,
    "<|start|>": 200006,
    "<|end|>": 200007,
    "<|message|>": 200008,
    "<|call|>": 200012,
}


async def complete(executor: Executor, body: object) -> Json | AsyncIterator[str]:
    request = protocol.validate(executor, "completions", body, "model", "prompt")
    prompts = request["prompt"]
    if isinstance(prompts, str) or isinstance(prompts[0], int):
        prompts = [prompts]
    envelope = protocol.envelope(request, "cmpl", "text_completion")
    count, jobs = executor.tokenizer.count, []
    for prompt in prompts:
        length = count(prompt) if isinstance(prompt, str) else len(prompt)
        tokens, ending = _script(executor, request, prompt, length)
        jobs.append((Generation(request, length, tokens, ending["finish_reason"]), ending))
    usage = protocol.usage(
        sum(job.prompt_tokens for job, _ in jobs), sum(len(job.tokens) for job, _ in jobs)
    )
    if request.get("stream"):
        return _stream(executor, request, jobs, envelope, usage)
    choices = []
    for index, (job, ending) in enumerate(jobs):
        steps = len([step async for step in executor.run(job)])
        choice = _choice(request, index, job.tokens, len(job.tokens) / max(steps, 1)) | ending
        if request.get("echo"):
            choice["text"] = prompts[index] + choice["text"]
        choices.append(choice)
    name = executor.arguments.name if len(jobs) > 1 else request["model"]
    return envelope | {"model": name, "choices": choices, "usage": usage}


async def _stream(
    executor: Executor,
    request: Json,
    jobs: list[tuple[Generation, Json]],
    envelope: Json,
    usage: Json,
) -> AsyncIterator[str]:
    for index, (job, ending) in enumerate(jobs):
        done = count = 0
        async for step in executor.run(job):
            done, count = done + len(step), count + 1
            choice = _choice(request, index, step, done / count)
            choice |= ending if done == len(job.tokens) else {}
            running = protocol.running_usage(request, job.prompt_tokens, done)
            yield protocol.event(envelope | {"choices": [choice]} | running)
    if protocol.wants_usage(request):
        yield protocol.event(envelope | {"choices": [], "usage": usage})
    yield protocol.DONE


def _script(
    executor: Executor, request: Json, prompt: str | list[int], length: int
) -> tuple[list[str], Json]:
    """The tokens of one reply, and the fields that say why it ended."""
    if not executor.admit(length):
        return [], {"finish_reason": "stop", "stop_reason": None}
    harmony = executor.config["model_type"] == "gpt_oss"
    if not isinstance(prompt, str):
        if request.get("echo"):
            raise Refusal('can only concatenate list (not "str") to list')
        prompt = model.vocabulary().decode(prompt) if harmony else ""
    if harmony and prompt.endswith("<|start|>assistant"):
        tokens = _harmony(request, prompt, executor.greedy)
    else:
        tokens = model.answer(request, prompt, None, greedy=executor.greedy)
    limit = min(model.limit(request), executor.context - length)
    stops = request.get("stop_token_ids") or []
    for position, token in enumerate(tokens[:limit]):
        if MARKERS.get(token) in stops:
            end = position + bool(request.get("include_stop_str_in_output"))
            return tokens[:end], {"finish_reason": "stop", "stop_reason": MARKERS[token]}
        if token in ("<|return|>", "<|call|>"):  # the model's own end of text
            return tokens[:position], {"finish_reason": "stop", "stop_reason": None}
    finish = "length" if len(tokens) >= limit else "stop"
    return tokens[:limit], {"finish_reason": finish, "stop_reason": None}


def _harmony(request: Json, prompt: str, greedy: bool) -> list[str]:
    opening = f"<|channel|>analysis<|message|>{model.THOUGHT}<|end|><|start|>assistant<|channel|>"
    last = prompt.split("<|start|>")[-2]
    result = re.fullmatch(r"functions\.\S+ to=assistant.*<\|message\|>(.*)<\|end\|>", last, re.S)
    tool = re.search(r"namespace functions \{.*?type ([\w-]+) = \((.*?)\) => any", prompt, re.S)
    if tool and not result:
        arguments = json.dumps(
            model.example({"required": re.findall(r"^(?!_:)(\w+): ", tool[2], re.M)})
        )
        call = f"commentary to=functions.{tool[1]} <|constrain|>json<|message|>{arguments}<|call|>"
        return model.split(opening + call)
    answer = model.answer(request, last, result[1] if result else None, greedy=greedy)
    return [*model.split(f"{opening}final<|message|>"), *answer, "<|return|>"]


def _choice(request: Json, index: int, tokens: list[str], speed: float) -> Json:
    choice = {"index": index, "text": "", "token_ids": None, "avg_decoded_tokens_per_iter": speed}
    if not request.get("detokenize", True):
        ids = model.vocabulary().encode("".join(tokens), allowed_special="all")
        return choice | {"token_ids": ids}
    marker = " {} " if request.get("spaces_between_special_tokens", True) else "{}"
    marker = "" if request.get("skip_special_tokens", True) else marker
    text = "".join(marker.format(token) if token in MARKERS else token for token in tokens)
    return choice | {"text": text}
