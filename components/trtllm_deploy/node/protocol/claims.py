"""Which stack holds a host, and the ledger of what it has made there."""

import contextlib
import json
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from . import paths
from .codec import decode
from .errors import Failure

LEDGER_FORMAT = 1
TAKE_OVER = "TRTLLM_DEPLOY_TAKE_OVER"
UNKNOWN_HOLDER = "unknown"  # of a host whose ledger is lost
NO_OWNER = ""  # of a part that came with a take-over
MALFORMED = (ValueError, TypeError, LookupError, AttributeError)  # what a damaged file raises


class LedgerLost(Failure):
    """Neither the ledger nor its copy can be read."""


@dataclass(frozen=True)
class Cleanup:
    stack: str  # as the ledger has it
    part: str
    owner: str  # the name of the component that made the part
    purge: bool = False


@dataclass(frozen=True)
class Entry:
    part: str
    kind: str
    name: str
    detail: list[str] = field(default_factory=list)


@dataclass
class Ledger:
    stack: str  # the holder's Claim.label
    user: str  # whose cache holds the weights: the first to log in, so teammates share it
    owners: dict[str, str] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    format: int = LEDGER_FORMAT
    former: str = ""  # the holder's Claim.former

    @property
    def holder_id(self) -> str:
        return self.stack.partition("@")[2]

    def find(self, kind: str, name: str | Path) -> Entry | None:
        return next((e for e in self.entries if (e.kind, e.name) == (kind, str(name))), None)

    def held_by(self, claim: Cleanup) -> bool:
        return (self.stack, self.owners.get(claim.part)) == (claim.stack, claim.owner)

    def drop(self, kind: str, name: str | Path) -> None:
        self.entries = [e for e in self.entries if (e.kind, e.name) != (kind, str(name))]


@dataclass(frozen=True)
class Claim:
    """A stack's identity on its hosts.

    Attributes:
        stack: `project/stack`. Only for people to read: stacks get renamed, and two backends can
            each have a stack of the same name.
        id: Random, made once and kept in state.
        former: The label of the claim that this one succeeds, if any.
    """

    stack: str
    id: str = ""
    former: str = ""

    @property
    def label(self) -> str:
        """What the ledger stores."""
        return f"{self.stack}@{self.id}" if self.id else self.stack

    def holds(self, ledger: Ledger) -> bool:
        if ledger.holder_id:
            return ledger.holder_id == self.id
        return ledger.stack in (self.label, self.former)

    def rival(self, ledger: Ledger) -> str:
        name = ledger.stack.partition("@")[0]
        twin = " It has this stack's name, but another state." if name == self.stack else ""
        return f"The stack {name} holds this host.{twin}"

    def refusal(self, ledger: Ledger) -> str:
        return (
            f"{self.rival(ledger)} Destroy that stack first. If its state is lost, take the host "
            f"over with `{TAKE_OVER}={shlex.quote(ledger.stack)} pulumi up --refresh`, or clear it "
            f"with `sudo {paths.NODE} uninstall` on the host."
        )


@dataclass(frozen=True)
class Install:
    claim: Claim
    host: str
    docker_group: bool = False
    take_over: str = ""  # the label of the stack that the user is taking the host from
    logins: list[str] = field(default_factory=list)  # other logins that keep their sudo rule


def first_ledger(texts: Iterable[str]) -> Ledger | None:
    """Given the texts of the ledger and of its copy, parses the first that is not damaged."""
    found = False
    for text in texts:
        found = True
        with contextlib.suppress(*MALFORMED):
            stored = json.loads(text)
            if stored["format"] > LEDGER_FORMAT:
                raise Failure("A newer trtllm-deploy set this host up. Upgrade yours.")
            return decode(Ledger, stored)
    if found:
        raise LedgerLost(
            f"{paths.LEDGER} is damaged and has no good copy, so it is not known which stack holds "
            f"this host. If yours does, rebuild it with `{TAKE_OVER}={UNKNOWN_HOLDER} pulumi up "
            f"--refresh`. Or clear the host with `sudo {paths.NODE} uninstall` there."
        )
    return None
