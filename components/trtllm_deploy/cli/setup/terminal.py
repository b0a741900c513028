"""Talks to the user."""

import getpass
from collections.abc import Callable

from ...node.protocol.errors import Failure
from .. import output


def say(text: str) -> None:
    output.say(f"setup: {text}")


def ask(question: str, clean: Callable[[str], str] = str, *, hidden: bool = False) -> str:
    """Asks until the answer is empty or `clean` accepts it."""
    while True:
        try:
            answer = getpass.getpass(f"{question}: ") if hidden else input(f"{question}: ").strip()
            return answer and clean(answer)
        except Failure as error:
            say(str(error))
        except EOFError:
            raise Failure("Stopped. Run it again to continue.") from None
