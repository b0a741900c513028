"""A file that arrives in ranges, in any order, from any number of threads or processes.

The list of ranges that are safely on disk follows the file's own bytes, and is cut off at the end.
So the two are always moved, and deleted, together.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

Range = tuple[int, int]  # its first byte, and the one after its last
CHECKPOINT_BYTES = 64 << 20  # the most of a range that a kill or a power cut can lose


@dataclass(frozen=True)
class Partial:
    path: Path
    size: int

    def gaps(self, start: int = 0, stop: int | None = None) -> list[Range]:
        """The ranges that have yet to arrive."""
        stop, found = self.size if stop is None else stop, []
        for first, after in [*sorted(self._arrived()), (stop, stop)]:
            if start < min(first, stop):
                found.append((start, min(first, stop)))
            start = max(start, after)
        return found

    def lacking(self) -> int:
        return sum(stop - start for start, stop in self.gaps())

    def _arrived(self) -> list[Range]:
        try:
            with self.path.open("rb") as file:
                file.seek(self.size)
                return [(int(a), int(b)) for a, b in re.findall(rb"\[(\d+) (\d+)]", file.read())]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def write(self, start: int, pieces: Iterable[bytes]) -> None:
        """Keeps what has come, even if `pieces` then fails."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab", buffering=0) as log, self.path.open("r+b") as file:
            os.pwrite(file.fileno(), b"\n", self.size)  # so that the list starts after the bytes
            at = file.seek(start)

            def checkpoint() -> int:
                file.flush()
                os.fdatasync(file.fileno())
                log.write(b"[%d %d]" % (start, at))
                return at

            try:
                for piece in pieces:
                    at += file.write(piece)
                    if at - start >= CHECKPOINT_BYTES:
                        start = checkpoint()
            finally:
                if at > start:
                    checkpoint()

    def finish(self, target: Path) -> None:
        if not self.size:
            self.write(0, [])
        os.truncate(self.path, self.size)
        self.path.replace(target)
