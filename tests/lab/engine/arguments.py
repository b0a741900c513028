"""The command line and the options file, refused where the real version refuses them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from . import verdicts, versions
from .host import Fatal, Json

ALIASES = {
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "ep_size": "moe_expert_parallel_size",
    "kv_cache_free_gpu_memory_fraction": "free_gpu_memory_fraction",
    "extra_llm_api_options": "config",
    "hf_revision": "revision",
}
DEFAULTS: Json = {
    "host": "localhost",
    "port": 8000,
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "max_batch_size": 2048,
    "max_num_tokens": 8192,
    "free_gpu_memory_fraction": 0.9,
}
CONVERTERS = {"int": int, "float": float}
NEED_A_DRAFT = ("Eagle", "Eagle3", "DraftTarget", "Draft_Target", "PARD")


class UsageError(Fatal):
    """A mistake on the command line, which ends with status 2."""


@dataclass(frozen=True)
class Arguments:
    model: str
    options: Json  # the file, as written
    values: Json  # the defaults, under the flags, under the file
    version: str
    command: str  # serve or embeddings

    def block(self, name: str) -> Json:
        return self.values.get(name) or {}

    def has(self, behaviour: str) -> bool:
        return versions.has(self.version, behaviour)

    @property
    def trusts_remote_code(self) -> bool:
        return bool(self.values.get("trust_remote_code"))

    @property
    def name(self) -> str:
        """The model's name at /v1/models."""
        given = Path(self.model).name if Path(self.model).is_dir() else self.model
        return str(self.values.get("served_model_name", given))

    @property
    def ranks(self) -> int:
        return int(self.values["tensor_parallel_size"] * self.values["pipeline_parallel_size"])

    @property
    def kv_fraction(self) -> float:
        name = "free_gpu_memory_fraction"
        return float((self.values | self.block("kv_cache_config"))[name])

    @property
    def draft(self) -> str | None:
        block = self.block("speculative_config")
        return block.get("speculative_model") or block.get("speculative_model_dir")

    @property
    def draft_length(self) -> int:
        block = self.block("speculative_config")
        if block.get("decoding_type") == "MTP":
            return int(block.get("num_nextn_predict_layers", 1))
        return int(block.get("max_draft_len") or 0)


def parse(argv: list[str], version: str) -> Arguments:
    commands = ("serve", "embeddings") if versions.has(version, "embeddings") else ("serve",)
    command, *words = argv if argv and argv[0] in commands else ["serve", *argv]
    model, flags = _flags(words, verdicts.table(version)[command])
    options = _options(Path(flags["config"])) if "config" in flags else {}
    if flags.get("backend") != "_autodeploy":  # which has options of its own
        _check_options(options, version)
    from_file = {ALIASES.get(key, key): value for key, value in options.items()}
    given = from_file | flags if versions.has(version, "flags win") else flags | from_file
    arguments = Arguments(model, options, DEFAULTS | given, version, command)
    if not 0 <= arguments.kv_fraction <= 1:
        raise Fatal("ValueError: kv_cache_config.free_gpu_memory_fraction must be between 0 and 1")
    if command == "embeddings" and arguments.ranks > 1:
        raise UsageError("Error: The embeddings server is single-GPU only")
    for name in ("tool_parser", "reasoning_parser"):
        if flags.get(name) == "auto" and not Path(model, "config.json").exists():
            raise UsageError(f"Error: Invalid value for --{name}: Cannot auto-detect for {model}")
    if arguments.block("speculative_config"):
        _check_speculation(arguments)
    return arguments


def _flags(argv: list[str], accepted: dict[str, list[str]]) -> tuple[str, Json]:
    flags: Json = {}
    positional = []
    words = iter(argv)
    for word in words:
        flag, equals, attached = word.partition("=")
        name = ALIASES.get(flag[2:], flag[2:])
        if not word.startswith("-"):
            positional.append(word)
        elif flag not in accepted:
            raise UsageError(f"Error: No such option: {flag}")
        elif accepted[flag] != ["switch"]:
            flags[name] = _value(flag, attached if equals else next(words, None), accepted[flag])
        elif equals:
            raise UsageError(f"Error: Option '{flag}' does not take a value.")
        else:
            flags[name] = True
    if not positional:
        raise UsageError("Error: Missing argument 'MODEL'.")
    if positional[1:]:
        raise UsageError(f"Error: Got unexpected extra argument ({positional[1]})")
    return positional[0], flags


def _value(flag: str, text: str | None, kinds: list[str]) -> Any:
    if text is None:
        raise UsageError(f"Error: Option '{flag}' requires an argument.")
    invalid = f"Error: Invalid value for '{flag}': {text!r} is not"
    if kinds[0].startswith("=") and f"={text}" not in kinds:
        raise UsageError(f"{invalid} one of {', '.join(repr(kind[1:]) for kind in kinds)}.")
    try:
        return CONVERTERS.get(kinds[0], str)(text)
    except ValueError:
        raise UsageError(f"{invalid} a valid number.") from None


def _options(path: Path) -> Json:
    try:
        options = yaml.safe_load(path.read_text())
    except (OSError, yaml.YAMLError) as error:
        raise Fatal(f"{type(error).__name__}: {error}") from None
    if not isinstance(options, dict):
        raise Fatal(f"TypeError: argument of type '{type(options).__name__}' is not iterable")
    return options


def _check_options(options: Json, version: str) -> None:
    for refused in verdicts.refusals(version, "options", options):
        *block, name = refused.path
        if not (block or refused.kinds):
            raise Fatal(f"ValueError: LLM got invalid argument: {name}")
        if name == "decoding_type" and version == "1.2.1":
            raise Fatal(f"ValueError: Invalid decoding type: {refused.value}")
        if name == "decoding_type":
            found = f"Input tag '{refused.value}' found using 'decoding_type'"
            raise Fatal(f"{found} does not match any of the expected tags")
        error = "pydantic_core._pydantic_core.ValidationError: 1 validation error"
        raise Fatal(f"{error} for {'.'.join(block) or 'TorchLlmArgs'}\n{name}\n  {refused.reason}")
    graphs = options.get("cuda_graph_config") or {}
    sizes, largest = graphs.get("batch_sizes"), graphs.get("max_batch_size")
    if sizes and largest and max(sizes) != largest:
        raise Fatal(
            "ValueError: Please don't set both cuda_graph_config.batch_sizes "
            "and cuda_graph_config.max_batch_size."
        )


def _check_speculation(arguments: Arguments) -> None:
    block, version = arguments.block("speculative_config"), arguments.version
    kind = block.get("decoding_type", "")
    if kind in NEED_A_DRAFT and not arguments.draft:
        raise Fatal("ValueError: Draft model must be provided")
    if kind != "AUTO" and arguments.draft_length <= 0:
        raise Fatal("ValueError: max_draft_len must be greater than 0")
    if kind == "NGram" and version == "1.2.1" and not block.get("max_matching_ngram_size"):
        raise Fatal("AssertionError: max_matching_ngram_size must be greater than 0")
    if block.get("max_concurrency") and block.get("draft_len_schedule"):
        raise Fatal("ValueError: max_concurrency and draft_len_schedule are mutually exclusive")
    if kind in ("Eagle", "Eagle3", "MTP") and arguments.values["pipeline_parallel_size"] > 1:
        raise Fatal(f"ValueError: {kind} does not support pipeline parallelism")
