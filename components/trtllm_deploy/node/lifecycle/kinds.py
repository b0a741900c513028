"""Each kind of ledger entry: how cleanup removes it, and how a refresh checks it for drift."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..artifacts import cache, images
from ..cluster import group, network
from ..host import authorized_keys, docker, jobs, ledger, system, systemd
from ..protocol import Entry, Slot
from ..protocol.errors import Failure
from ..serving import releases
from . import docker_group


@dataclass(frozen=True)
class Kind:
    remove: Callable[[Entry], object]  # must succeed when the thing is already gone
    check: Callable[[Entry], Iterable[str]] = lambda _: ()
    download: bool = False  # stays on the host unless purgeOnDestroy is set


def _delete(entry: Entry) -> None:
    system.remove(Path(entry.name))


def _remove_image(entry: Entry) -> None:
    """It stays if the user has replaced it, or if Docker refuses because a container has it."""
    with contextlib.suppress(Failure):
        if entry.detail in ([], [docker.fingerprint(entry.name)]):
            images.remove(entry.name)


def _check_keys(entry: Entry) -> Iterator[str]:
    if not all(line in system.read(Path(entry.name)) for line in entry.detail):
        yield f"the group's keys are gone from {entry.name}"


def _check_tunnel_login(entry: Entry) -> Iterator[str]:
    if not all(line in system.read(authorized_keys.path()) for line in entry.detail):
        yield f"a tunnel's key is gone from {authorized_keys.path()}"


def _check_service(entry: Entry) -> Iterator[str]:
    if not (systemd.is_enabled(entry.name) and systemd.state(entry.name) == "active"):
        yield f"the unit {entry.name} was stopped or disabled"


def _check_unit(entry: Entry) -> Iterator[str]:
    name, wanted = entry.name, entry.detail == ["enabled"]
    if systemd.is_enabled(name) != wanted:
        yield f"the unit {name} was {'disabled' if wanted else 'enabled'}"
    elif systemd.is_active(name) != wanted:
        yield f"the unit {name} is {systemd.state(name)}"
    elif wanted and (slot := Slot.of_part(entry.part)):
        yield from _check_model(slot)


def _check_model(slot: Slot) -> Iterator[str]:
    if not (status := releases.status(slot)).is_healthy:
        yield f"{slot.name or 'the model'} is not serving ({status.phase})"
    identity = system.read(slot.current)
    options = releases.options_file(slot, identity)
    if releases.load(slot, identity).server.options != system.read(options):
        yield f"{options} was edited"


def _check_container(entry: Entry) -> Iterator[str]:
    if docker.containers().get(entry.name) != "running":
        yield f"the container {entry.name} is not running"


def _check_netplan(_: Entry) -> Iterator[str]:
    for port in network.lacking(network.given()):
        yield f"{port} lost its address or its cable"


def _check_docker_group(entry: Entry) -> Iterator[str]:
    if not docker_group.has(entry.name):
        yield f"{entry.name} left the docker group"


def _check_file(entry: Entry) -> Iterator[str]:
    path = Path(entry.name)
    if [ledger.checksum(system.read(path))] != entry.detail:
        yield f"{path} was {'edited' if path.exists() else 'removed'}"


# In the order of removal. Jobs, keys and units go first, so that nothing starts a container again.
KINDS = {
    "job": Kind(lambda e: jobs.stop(e.name)),
    "authorized": Kind(lambda _: group.authorize([]), _check_keys),
    # Its name is a text that only its line in authorized_keys has.
    "tunnel-login": Kind(lambda e: authorized_keys.replace(e.name, []), _check_tunnel_login),
    "service": Kind(lambda e: systemd.remove_service(e.name), _check_service),
    "unit": Kind(lambda e: systemd.uninstall(e.name), _check_unit),
    "container": Kind(lambda e: docker.remove(e.name), _check_container),
    "leftover": Kind(lambda e: docker.remove(e.name)),  # a container that is finishing its streams
    "network": Kind(lambda e: system.attempt("docker", "network", "rm", e.name)),
    "netplan": Kind(lambda _: network.configure({}), _check_netplan),
    "docker-group": Kind(lambda e: docker_group.remove(e.name), _check_docker_group),
    "file": Kind(_delete, _check_file),
    "tree": Kind(_delete),
    "weights": Kind(lambda e: cache.purge(Path(e.name), e.detail), download=True),
    "download": Kind(_delete, download=True),
    "image": Kind(_remove_image, download=True),
}
