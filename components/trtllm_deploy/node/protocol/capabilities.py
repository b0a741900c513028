"""What clients can ask of a model as it is served."""

from dataclasses import dataclass, replace

# Ends the options, unless the user chose. The host drops it if the model cannot take it.
JSON_OUTPUT = "guided_decoding_backend: xgrammar # if the model allows\n"


@dataclass(frozen=True)
class Capabilities:
    """Lengths are in tokens. 0 means that only the model limits it."""

    task: str = "generate"  # or embed
    context_length: int = 0  # of a prompt and its answer
    prompt_length: int = 0
    limited_by: str = ""  # the setting that decides `prompt_length`; empty for the model itself
    tools: bool = False  # tool calls arrive as `tool_calls`
    reasoning: bool = False  # reasoning arrives apart from the answer
    messages_api: bool = False  # the engine itself serves /v1/messages
    stretched: bool = False  # the engine was told to go past the model's own context

    def within(self, context: int) -> "Capabilities":
        """Lowered to a model's own context length, if that is known."""
        return self if self.stretched and self.context_length else self.lowered(context, "")

    def lowered(self, tokens: int, by: str) -> "Capabilities":
        """With no more than `tokens` in a sequence, because of the setting `by`. 0 is no limit."""
        if not tokens:
            return self
        lowered = replace(self, context_length=min(self.context_length or tokens, tokens))
        if 0 < self.prompt_length < tokens:
            return lowered
        return replace(lowered, prompt_length=tokens, limited_by=by)

    @property
    def summary(self) -> str:
        if not self.prompt_length:
            return "A prompt may be as long as the model's context."
        limit = f"A prompt may have up to {self.prompt_length:,} tokens"
        if not self.limited_by:
            return f"{limit}, the model's whole context."
        is_flag = self.limited_by.startswith(("serve.", "options.max_"))
        change = "set `contextLength`" if is_flag else "raise it"
        return f"{limit} (`{self.limited_by}`). For more, {change}."
