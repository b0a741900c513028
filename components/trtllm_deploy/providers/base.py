"""What the providers share."""

import contextlib
import secrets
import sys
from collections.abc import Iterator
from typing import Any

import pulumi
from pulumi import dynamic

from ..node import protocol
from ..node.protocol.errors import Failure, pasteable
from ..ssh import remote_node
from ..ssh.agent import Credentials
from ..ssh.openssh import Session
from . import lifeline

Props = dict[str, Any]


class Failed(Exception):
    __module__ = "builtins"  # so that the error is not prefixed with this module's path


def stack_name() -> str:
    """What `--stack` takes. Only the program knows it."""
    organization, stack = pulumi.get_organization(), pulumi.get_stack()
    return stack if organization in (None, "", "organization") else f"{organization}/{stack}"


class Provider(dynamic.ResourceProvider):
    """Carries the stack's name into the providers' process, which Pulumi does not tell it."""

    serialize_as_secret_always = False  # it holds no secret, and encrypting takes time
    stack = ""

    def __init__(self) -> None:
        self.stack = stack_name()

    def configure(self, _request: dynamic.ConfigureRequest) -> None:
        Provider.stack = Provider.stack or self.stack
        lifeline.end_with_the_engine()


class Sender(Provider):
    """Sends something that is too large for a Command's stdin, and again when an input changes."""

    def send(self, props: Props) -> None:
        raise NotImplementedError

    def create(self, props: Props) -> dynamic.CreateResult:
        self.send(props)
        return dynamic.CreateResult(serial(), {})

    def update(self, _id: str, _olds: Props, news: Props) -> dynamic.UpdateResult:
        self.send(news)
        return dynamic.UpdateResult({})


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Keeps Pulumi from printing a traceback with a Failure."""
    try:
        yield
    except Failure as error:
        sys.tracebacklimit = 0
        raise Failed(pasteable(str(error), Provider.stack)) from None


def credentials(props: Props) -> Credentials:
    return protocol.decode(Credentials, props.get("credentials") or {})


def session(props: Props) -> contextlib.AbstractContextManager[Session]:
    """Logs in with the props that `Host.access` gives."""
    return remote_node.share(props["login"], credentials(props))


def serial() -> str:
    """A new value for an output, which makes the steps that follow it run again."""
    return secrets.token_hex(6)


def say(message: str) -> None:
    print(pasteable(message, Provider.stack), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")
