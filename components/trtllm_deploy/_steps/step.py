"""The building blocks of the components: a verb as a Command, and the dynamic resources."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import pulumi
from pulumi_command import remote

from ..node import protocol
from ..node.protocol.errors import Failure
from ..providers.cleanup import CleanupProvider
from ..ssh import remote_node
from . import console, hooks, stack_claim
from .host import Host
from .provided import Provided

if TYPE_CHECKING:
    from ..settings import Findings

T = TypeVar("T")
Resources = pulumi.Input[Sequence[pulumi.Input[pulumi.Resource]]]


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Turns an expected error into a RunError, which Pulumi shows without a traceback."""
    try:
        yield
    except (Failure, ValueError) as error:
        raise console.refusal(str(error)) from None


def require(found: "Findings") -> None:
    if found.errors:
        raise console.refusal("\n".join(found.errors))


def combine(function: Callable[..., T], *values: pulumi.Input[Any]) -> pulumi.Output[T]:
    """Calls a plain function once its arguments are known."""
    return pulumi.Output.all(*values).apply(lambda known: function(*known))


def stamp(*values: pulumi.Input[Any]) -> pulumi.Output[str]:
    """A short hash that changes whenever one of the values does."""
    return combine(protocol.digest, *values)


def _joined(resources: Resources, *more: pulumi.Resource) -> Resources:
    if isinstance(resources, Sequence):
        return [*resources, *more]
    return combine(lambda known: [*known, *more], resources)


class Step(remote.Command):
    """Runs one verb of `node`, with its request on stdin.

    It has no `delete` and no `triggers`: Pulumi deletes a replaced resource last, which would
    remove the new thing, and never deletes a failed one. It runs again when its request or
    anything in `after` changes; `waits_for` only sets the order. `in_preview` has hooks that run
    before the step, in a preview too.
    """

    def __init__(
        self,
        name: str,
        host: Host,
        verb: str,
        request: pulumi.Input[Any] = None,
        *,
        parent: pulumi.Resource,
        waits_for: Resources = (),
        after: Sequence[pulumi.Input[Any]] = (),
        job: str | None = None,
        fields: Mapping[str, pulumi.Input[str]] | None = None,
        in_preview: pulumi.ResourceHookBinding | None = None,
    ) -> None:
        def command_line(options: Mapping[str, str]) -> str:
            flags = [each for key, value in options.items() for each in (f"--{key}", value)]
            return shlex.join(remote_node.command(verb, *flags))

        options = {
            **({"job": job} if job else {}),
            **(fields or {}),
            "after": stamp(host.epoch, *after),
        }
        super().__init__(
            name,
            connection=host.route.connection,
            create=pulumi.Output.all(**options).apply(command_line),
            stdin=combine(protocol.encode_request, {} if request is None else request),
            logging=remote.Logging.NONE,
            add_previous_output_in_env=False,
            opts=pulumi.ResourceOptions(
                parent=parent,
                depends_on=_joined(waits_for),
                hooks=hooks.relay().attend(name, host.route, job, in_preview),
            ),
        )

    @property
    def result(self) -> pulumi.Output[dict[str, Any]]:
        return self.stdout.apply(remote_node.result)


class Cleanup(Provided):
    """On deletion, removes from the host what one part of its ledger lists, if `owner` owns it."""

    serial: pulumi.Output[str]

    def __init__(
        self,
        name: str,
        host: Host,
        part: str,
        owner: str,
        *,
        parent: pulumi.Resource,
        intent: pulumi.Input[str] = "",
        waits_for: Resources = (),
        hooks: pulumi.ResourceHookBinding | None = None,
    ) -> None:
        props = {"claim": stack_claim.of_part(part, owner), "intent": intent, "serial": None}
        options = pulumi.ResourceOptions(
            parent=parent,
            depends_on=_joined(waits_for, host.cleanup),
            deleted_with=host.cleanup,  # whose delete removes every part
            hooks=hooks,
        )
        super().__init__(CleanupProvider, name, host.access | props, options)
