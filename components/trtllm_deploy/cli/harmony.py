"""`trtllm-deploy harmony`"""

import contextlib
import json
import os
import sys
from argparse import Namespace
from pathlib import Path

from ..inference import harmony_api
from ..inference.openai_api import Json
from ..node.protocol import paths
from ..node.protocol.errors import Failure
from . import connection, output
from .deployment import Deployment

_FOLDER_VARIABLE = "TIKTOKEN_ENCODINGS_BASE"


def run(args: Namespace) -> int:
    prompt = _prompt(args) if args.prompt else _conversation(args)
    deployment = None if args.url else Deployment.read(args.stack)
    with connection.connect(args, deployment) as (client, model):
        weights = deployment.running(args.model).model if deployment else model
        if not args.model and "gpt-oss" not in weights.lower():  # its vocabulary would differ
            raise Failure(f"Harmony is for gpt-oss. If {model} is one, say so with --model.")
        request = connection.sampling(args) | {"model": model}
        encoding = None
        if isinstance(prompt, str):
            completion = harmony_api.send_text(client, request, prompt)
        else:
            encoding = _encoding(deployment, model)
            completion = harmony_api.send(client, request, prompt, encoding)
    if args.json:
        output.print_json(harmony_api.parse(completion, encoding or _encoding(deployment, model)))
    else:
        print(completion.raw, flush=True)
    if not completion.raw.startswith(("<|", " to=")):
        raise Failure("The reply is not harmony. A prompt has to end with <|start|>assistant.")
    if completion.finish_reason == "length":
        output.note("The reply was cut short. Try a larger --max-tokens.")
    return 0


def _prompt(args: Namespace) -> str:
    if any((args.message, args.system, args.developer, args.reasoning, args.tools, args.messages)):
        raise Failure("--prompt is sent as it is. Leave out the other messages and tools.")
    if not (prompt := _read(args.prompt).rstrip("\r\n")):
        raise Failure("The prompt is empty. Write harmony that ends with <|start|>assistant.")
    return prompt


def _conversation(args: Namespace) -> harmony_api.Conversation:
    if not args.message and not args.messages:
        raise Failure("There is nothing to send. Give a message, --messages or --prompt.")
    given = {"system": args.system, "developer": args.developer, "user": " ".join(args.message)}
    turns = [{"role": role, "content": text} for role, text in given.items() if text]
    effort = args.reasoning or "medium"
    return harmony_api.conversation([*_list(args.messages), *turns], _list(args.tools), effort)


def _read(name: str) -> str:
    return sys.stdin.read() if name == "-" else Path(name).read_text("utf-8", "replace")


def _list(name: str | None) -> list[Json]:
    try:
        entries = json.loads(_read(name)) if name else []
    except ValueError as error:
        raise Failure(f"{name} is not JSON: {error}") from None
    if not isinstance(entries, list):
        raise Failure(f"{name} has to hold a JSON list.")
    return entries


def _encoding(deployment: Deployment | None, model: str) -> harmony_api.Encoding:
    """Prefers a copy of the head's vocabulary to a download, so that it works offline."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    copy = cache / "trtllm-deploy" / paths.VOCABULARY
    if _FOLDER_VARIABLE in os.environ:
        return harmony_api.load_encoding()
    if deployment and not copy.exists():
        head = deployment.running(model).hosts[0]
        with contextlib.suppress(Failure), deployment.session(head) as session:
            done = session.run("cat", f".cache/huggingface/{paths.VOCABULARY}", seconds=120)
            if not done.returncode:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(done.stdout)
    if copy.exists():
        os.environ[_FOLDER_VARIABLE] = str(copy.parent)
    try:
        return harmony_api.load_encoding()
    except Failure:  # the library checks its hash; a bad copy is fetched again next time
        copy.unlink(missing_ok=True)
        raise
