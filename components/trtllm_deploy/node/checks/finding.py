"""What a check has to say."""

from dataclasses import dataclass

ALWAYS = ""  # in place of a name, for what cannot be skipped


@dataclass(frozen=True)
class Finding:
    check: str
    text: str
    blocks: bool = True

    def __str__(self) -> str:
        first, newline, rest = self.text.partition("\n")
        name = f" (skipChecks: {self.check})" if self.check else ""
        return first + name + newline + rest
