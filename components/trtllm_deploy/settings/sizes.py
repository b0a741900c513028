"""Limits on the size and nesting of settings. They are checked before anything else reads one."""

from collections.abc import Iterator, Mapping

DEPTH = 16
KEYS = 256  # In one block.
KEY_BYTES = 255
TEXT_BYTES = 4096  # The longest path on Linux.
FREE_TEXT_BYTES = 64 * 1024  # Room for a chat template.
# Linux passes a process at most 128 KiB in one argument, and mpirun joins its variables into one.
TOTAL_BYTES = 96 * 1024
LARGEST_NUMBER = 2**64
TOO_DEEP = f"is nested more than {DEPTH} levels deep; flatten it"

_PASTED = "check what was pasted there"
_FREE_FORM = ("env", "options", "flags")


def check_size(name: str, value: object) -> None:
    """Raises a ValueError with a ".key: remedy" line. `name` is the setting's own key."""
    total = 0
    for size in _sizes(value, "", 0, name.strip().lower() in _FREE_FORM):
        if (total := total + size) > TOTAL_BYTES:
            raise ValueError(
                f"holds more than {TOTAL_BYTES:,} bytes in all; remove entries, "
                "or move the data into a file and add that to `mounts`"
            )


def located(key: str, error: object) -> str:
    """Puts a key before an error's text, which may start with the rest of the path."""
    return f"{key}{'' if str(error).startswith(('.', '[')) else ': '}{error}"


def check_text(text: str, limit: int = TEXT_BYTES) -> None:
    if (size := _bytes(text)) > limit:
        raise ValueError(f"is {size:,} bytes long; shorten it to {limit:,}")


def _sizes(value: object, path: str, depth: int, free_form: bool) -> Iterator[int]:
    """The size of each part, lazily, so that the caller can stop early in a huge value."""
    where = f"{path}: " if path else ""
    if depth > DEPTH:
        raise ValueError(where + TOO_DEEP)
    if isinstance(value, Mapping):
        if len(value) > KEYS:
            raise ValueError(f"{where}has {len(value):,} keys; give at most {KEYS}")
        for key, item in value.items():
            if _bytes(name := str(key)) > KEY_BYTES:
                raise ValueError(f"{where}has a key of more than {KEY_BYTES} bytes; shorten it")
            yield _bytes(name)
            free = free_form or name.strip().lower() in _FREE_FORM
            yield from _sizes(item, f"{path}.{name}", depth + 1, free)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _sizes(item, f"{path}[{index}]", depth + 1, free_form)
    elif isinstance(value, int) and abs(value) > LARGEST_NUMBER:
        remedy = "give one that fits in 64 bits" if free_form else _PASTED
        raise ValueError(f"{where}is too large a number; {remedy}")
    elif isinstance(value, str | int):
        # Most settings have a lower limit of their own, which they name when they are validated.
        if (size := _bytes(str(value))) > FREE_TEXT_BYTES:
            remedy = f"shorten it to {FREE_TEXT_BYTES:,}" if free_form else _PASTED
            raise ValueError(f"{where}is {size:,} bytes long; {remedy}")
        yield size
    yield 1


def _bytes(text: str) -> int:
    return len(text.encode(errors="replace"))
