"""Records the shipped stacks' state for later releases: python -m lab.released VERSION"""

import json
import sys

from .borrow import borrowed
from .system import CHECKOUT, write

OF_THIS_MACHINE = ("sourcePosition", "stackTrace")


def record(version: str) -> None:
    with borrowed("released") as lab:
        for name in ("spark", "h100", "gpt-oss"):
            stack = lab.up(name)
            stack.up()
            state = stack.export()
            for resource in state["deployment"]["resources"]:
                for key in OF_THIS_MACHINE:
                    resource.pop(key, None)
            write(CHECKOUT / f"tests/e2e/released/{version}/{name}.json", json.dumps(state) + "\n")


if __name__ == "__main__":
    record(*sys.argv[1:])
