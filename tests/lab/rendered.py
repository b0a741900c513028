"""All that the product says to the engine: its command lines, options files and requests."""

import contextlib
import io
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import yaml

from trtllm_deploy.cli import main
from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol.servers import ENGINE_METRICS
from trtllm_deploy.node.serving import probe, rules
from trtllm_deploy.plan import placement, server
from trtllm_deploy.settings import Settings, catalog, recipe

from .engine.loopback import Loopback
from .hub import TAGGED
from .previews import without_secrets
from .system import CHECKOUT, wait_until
from .vocabulary import vocabulary

Json = dict[str, Any]
SPECULATION = {"speculative_config": {"decoding_type": "NGram", "max_draft_len": 3}}


@dataclass(frozen=True)
class Start:
    name: str
    version: str
    argv: list[str]  # after trtllm-serve
    options: Json


def starts() -> list[Start]:
    """One for each model of each stack file, example and recipe."""
    configs = {}
    for file in [*CHECKOUT.glob("Pulumi.*.yaml"), *CHECKOUT.glob("examples/Pulumi.*.yaml")]:
        config = yaml.safe_load(without_secrets(file))["config"]
        configs[file.name] = {key.removeprefix("trtllm:"): value for key, value in config.items()}
    for name in ("spark", "h100", "gpt-oss"):
        configs[f"{name} long"] = configs[f"Pulumi.{name}.yaml"] | {"contextLength": 2048}
    for name, gpu, each in catalog.suitable(catalog.catalog(), None, None):
        per_host = 1 if gpu == "gb10" else min(each.gpus, 8)
        hosts = [f"host-{number}" for number in range(each.gpus // per_host)]
        hardware = {"gpu": gpu, "hosts": hosts, "gpusPerHost": per_host}
        configs[f"{name} on {gpu}"] = {"recipe": name} | hardware
    return [start for name in sorted(configs) for start in _starts(name, configs[name])]


def _starts(name: str, config: Json) -> Iterator[Start]:
    settings = Settings.model_validate(recipe.expand(config, "")[0])
    for entry in settings.entries.values():
        placed = placement.place(entry, ["head"], 0)
        rendered = server.server_of(placed, 4096 if entry.gpu_memory else None, is_open=False)
        argv = rendered.command[rendered.command.index("trtllm-serve") + 1 :]
        version = rendered.image.rpartition(":")[2]
        options = yaml.safe_load(rendered.options + ENGINE_METRICS)  # which monitoring adds
        yield Start(f"{name} {entry.name}".strip(), version, argv, options)


def requests(folder: Path) -> list[Json]:
    """The `path` and `body` of each request that the probe and the commands send."""
    (folder / "tools.json").write_text(json.dumps([{"name": "now", "description": "The time"}]))
    asking = [["selftest"], ["chat", "Hi"], ["chat", "--max-tokens", "9", "Hi"]]
    harmony = [["harmony", "Hi"], ["harmony", "--json", "--tools", f"{folder}/tools.json", "Hi"]]
    chatty, base, embedding = (Loopback(folder, "1.3.0rc28") for _ in range(3))
    (base.cache(TAGGED) / "tokenizer_config.json").write_text("{}")
    encodings = {"TIKTOKEN_ENCODINGS_BASE": str(vocabulary().parent)}
    chatty.environment |= encodings
    small = {"kv_cache_config": {"max_tokens": 40_000}}
    with mock.patch.dict("os.environ", encodings):
        with chatty.serving("openai/gpt-oss-20b", options=SPECULATION | small):
            _ask(chatty, [*asking, *harmony], "generate")
        with base.serving(TAGGED, options=small):
            _ask(base, asking, "generate")
        with embedding.serving("Qwen/Qwen3-Embedding-0.6B", command="embeddings"):
            _ask(embedding, [], "embed")
    return [*chatty.bodies(), *base.bodies(), *embedding.bodies()]


def _ask(host: Loopback, commands: list[list[str]], task: str) -> None:
    host.fault("record")
    judge = rules.Rules(protocol.Limits(60, 60, 60, 1), time.monotonic)
    judge.launched()
    options, capabilities = yaml.safe_dump(SPECULATION), protocol.Capabilities(task)
    described = protocol.Server("any", "", host.port, [], options, {}, capabilities)
    container = protocol.Container("", "", "", "", [], protocol.Weights("m"))
    with contextlib.closing(probe.Probe(described, judge, container)):
        wait_until(lambda: judge.serving_since, "the probe to get an answer")
    for command, *arguments in commands:
        with contextlib.redirect_stdout(io.StringIO()):
            main([command, "--url", host.url, *arguments])
