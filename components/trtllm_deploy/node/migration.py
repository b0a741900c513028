"""Opens what release 0.1.0 stored, in Pulumi's state and on hosts. No other module knows of it.

It had two formats. The early one (commit ec4f642) gave claims no id and ran Caddy. The late one
(43386a2) ran HAProxy and had monitoring.

Until `up` has installed today's `node`, a host keeps its own, which answers `refresh` and
`destroy`. Pulumi also needs providers/ready.py, to delete a resource that both formats have.
"""

from pathlib import Path
from typing import Any

from . import protocol
from .host import authorized_keys, ledger, system
from .protocol import paths

_CADDY = paths.GATEWAY_DATA / "caddy"
_MONITORING = paths.STATE / "monitoring"
_METRICS_LOGIN = f'command="{paths.NODE} metrics-only"'


def of_state(props: dict[str, Any]) -> dict[str, Any]:
    """A dynamic resource's stored outputs, as they would be today."""
    if (login := props["login"]).get("jump"):
        jump = login["jump"] | {"host_key": ""}
        props = props | {"login": login | {"jump": None, "jumps": [jump]}}
    if "id" not in (claim := props.get("claim", {"id": ""})):
        props = props | {"claim": claim | {"former": claim["stack"]}}
    return props


def was_inherited(claim: protocol.Claim, part: str, found: protocol.Ledger) -> bool:
    """The `up` that gives a host's claim its id may also delete a part, whose claim has none."""
    return part != "host" and not claim.id and claim.stack == found.former


def of_host() -> None:
    """Runs before today's `node` is installed. Running it again is harmless."""
    if paths.ASSIGNMENT.exists():  # every `up` since writes it
        return
    _gateway()
    _monitoring()
    _downloads()
    _discard(paths.CONFIG / "slots.json")


def _gateway() -> None:
    """Keeps the CA, which clients trust. The running proxy serves until its successor starts."""
    if "gateway" in ledger.read().owners:
        ledger.own("gateway", paths.GATEWAY_DATA)
    old, new = _CADDY / "pki/authorities/local", paths.GATEWAY_DATA / "ca"
    if (old / "root.crt").exists() and not (new / "root.crt").exists():
        system.write(new / "root.key", system.read(old / "root.key"), 0o600)
        system.write(new / "root.crt", system.read(old / "root.crt"))
    names = (
        "started-with",
        "applied.json",
        "upstreams.json",
        "haproxy/haproxy.image",
        "haproxy/reader.image",
    )
    _discard(_CADDY, paths.CONFIG / "gateway.json", *(paths.GATEWAY_DATA / each for each in names))


def _monitoring() -> None:
    """Its history now stays when it is turned off, and it has no SSH key of its own."""
    if ledger.read().find("tree", _MONITORING):
        ledger.own("host", _MONITORING)
    _discard(*(file for each in ("key*", "*.known", "*.sock") for file in _MONITORING.glob(each)))
    if ledger.read().find("tunnel-login", _METRICS_LOGIN):
        authorized_keys.replace(_METRICS_LOGIN, [])
        ledger.forget("tunnel-login", _METRICS_LOGIN)


def _downloads() -> None:
    """What rsync and `hf` left beside the models that the stack fetched."""
    for entry in ledger.read().entries:
        if entry.kind == "weights":
            repository = Path(entry.name).parents[1]
            _discard(repository / "blobs/.partial", repository.parent / ".partial")
        elif entry.kind == "repository":
            _discard(Path(entry.name).parent / ".locks" / Path(entry.name).name)


def _discard(*places: Path) -> None:
    for each in places:
        system.remove(each)
        ledger.forget("file", each)
