"""How each coding agent is pointed at an endpoint for one run, with none of its files changed."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ...node.protocol.errors import Failure

KEY = "TRTLLM_API_KEY"
_PROVIDER = "trtllm"
_LONGEST_REPLY = 32_000  # tokens; Claude Code and OpenCode ask for no more by default


@dataclass(frozen=True)
class Target:
    url: str  # ends in /v1
    model: str
    context: int  # tokens of a prompt and its reply together

    @property
    def reply(self) -> int:
        """The tokens to keep for a reply. A client compacts its history before it needs them."""
        return min(self.context // 8, _LONGEST_REPLY)


@dataclass(frozen=True)
class Settings:
    env: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)

    def command(self, arguments: list[str]) -> list[str]:
        """Ours go last: Codex forgets each --config before its subcommand if one comes after."""
        end = [*arguments, "--"].index("--")
        return [*arguments[:end], *self.flags, *arguments[end:]]


@dataclass(frozen=True)
class Client:
    title: str
    package: str  # on npm
    settings: Callable[[Target, Mapping[str, str]], Settings]  # given the user's environment
    key_variable: str = KEY
    ca_variable: str = "NODE_EXTRA_CA_CERTS"
    # The user's variables that would send requests elsewhere, or another service's key to us.
    displaced: tuple[str, ...] = ()
    least_context: int = 32_768  # tokens


def _claude(target: Target, _environment: Mapping[str, str]) -> Settings:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("HAIKU", "SONNET", "OPUS", "FABLE"))
    models = ("ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL")
    return Settings(
        {
            "ANTHROPIC_BASE_URL": target.url.removesuffix("/v1"),
            **dict.fromkeys(models, target.model),
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply),
            # Otherwise a URL or a key in the user's settings.json wins over these.
            "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
            # That line starts the prompt and changes, so no prefix could be reused.
            "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
            "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS": "1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
    )


def _codex(target: Target, _environment: Mapping[str, str]) -> Settings:
    provider = {"name": "TensorRT-LLM", "base_url": target.url, "env_key": KEY}
    config = {
        "model": target.model,
        "model_provider": _PROVIDER,
        **{f"model_providers.{_PROVIDER}.{name}": value for name, value in provider.items()},
        "model_context_window": target.context,
        "model_auto_compact_token_limit": target.context - target.reply,
        "web_search": "disabled",  # OpenAI's servers do the searching
    }
    # A JSON string or number is also one in TOML.
    values = {name: json.dumps(value, ensure_ascii=False) for name, value in config.items()}
    return Settings(flags=[f"--config={name}={value}" for name, value in values.items()])


def _opencode(target: Target, environment: Mapping[str, str]) -> Settings:
    variable, model = "OPENCODE_CONFIG_CONTENT", f"{_PROVIDER}/{target.model}"
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "TensorRT-LLM",
        "options": {"baseURL": target.url, "apiKey": f"{{env:{KEY}}}"},
        "models": {target.model: {"limit": {"context": target.context, "output": target.reply}}},
    }
    try:
        config = json.loads(environment.get(variable) or "{}")
        config["provider"] = config.get("provider", {}) | {_PROVIDER: provider}
    except (AttributeError, TypeError, ValueError):
        raise Failure(f"{variable} is not a JSON object. Correct it, or unset it.") from None
    return Settings({variable: json.dumps(config | {"model": model, "small_model": model})})


CLIENTS = {
    "claude": Client(
        "Claude Code",
        "@anthropic-ai/claude-code",
        _claude,
        key_variable="ANTHROPIC_AUTH_TOKEN",
        least_context=64_000,  # Its instructions and tools take 25,000, and it reserves 20,000.
        displaced=(
            "ANTHROPIC_",
            "CLAUDE_CODE_API_BASE_URL",
            "CLAUDE_CODE_OAUTH_TOKEN",
            "CLAUDE_CODE_USE_ANTHROPIC_",
            "CLAUDE_CODE_USE_BEDROCK",
            "CLAUDE_CODE_USE_FOUNDRY",
            "CLAUDE_CODE_USE_GATEWAY",
            "CLAUDE_CODE_USE_MANTLE",
            "CLAUDE_CODE_USE_VERTEX",
        ),
    ),
    "codex": Client("Codex", "@openai/codex", _codex, ca_variable="CODEX_CA_CERTIFICATE"),
    "opencode": Client("OpenCode", "opencode-ai", _opencode),
}
