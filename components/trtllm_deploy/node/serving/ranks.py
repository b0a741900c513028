"""Starts and removes the engine's containers, on this host and on its peers."""

import contextlib
import functools
import os
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path

from .. import protocol
from ..artifacts import container_view
from ..cluster import peers
from ..host import docker, ledger, machine, system, systemd
from ..protocol import Slot, paths
from ..protocol.errors import Absent, Failure
from ..protocol.paths import Inside
from . import autotuner, releases, sharing, stage

# Runs its arguments once a line comes on stdin. If stdin closes first, the container ends.
ON_A_LINE = ("bash", "-c", 'read -r && exec "$@"', "bash")


def rdma_devices() -> list[str]:
    return (
        ["--device", "/dev/infiniband:/dev/infiniband"] if Path("/dev/infiniband").exists() else []
    )


def run_command(container: protocol.Container, *options: str) -> list[str]:
    """Adds to the planned arguments what only this host knows."""
    folder = paths.CONTAINERS / container.id
    compiled = f"{paths.COMPILED / container.fingerprint}:{Inside.COMPILED}"
    mounts = [*container_view.volumes(container), compiled]
    # Named devices survive a `systemctl daemon-reload`; those that --gpus adds may not.
    devices = [
        f"--device={each}" for each in sorted(Path("/dev").glob("nvidia*")) if each.is_char_device()
    ]
    if container.hostfile:
        mounts += [
            f"{folder / 'hostfile'}:{Inside.HOSTFILE}:ro",
            f"{paths.MPI_LOGIN}:{paths.MPI_LOGIN}:ro",
        ]
        devices += rdma_devices()
    volumes = [f"--volume={each}" for each in mounts]
    return docker.run_command(
        container.name, "--rm", *options, *container.arguments, *devices, *volumes, container.image
    )


def make_room(container: protocol.Container, port: int = 0) -> None:
    docker.remove(*Slot(container.slot).containers)
    sharing.occupy(protocol.Place.of(container, port))
    if protocol.NETWORK in container.arguments:
        _make_network()
    autotuner.remove_damaged(container)
    if container.unified_memory:  # there, the page cache uses up memory that the GPU needs
        system.attempt("sync", seconds=300)
        Path("/proc/sys/vm/drop_caches").write_text("3\n")


def _make_network() -> None:
    """Docker keeps the containers of other networks out. `docker network prune` may remove it."""
    exists = functools.partial(system.attempt, "docker", "network", "inspect", protocol.NETWORK)
    if exists().returncode:
        ledger.note("host", "network", protocol.NETWORK)
        with system.locked():
            if exists().returncode:
                system.run("docker", "network", "create", "--label", docker.LABEL, protocol.NETWORK)


def starting_peers(
    container: protocol.Container,
) -> contextlib.AbstractContextManager[Callable[[], object]]:
    """Has each peer replace its old rank by an idle container. Yields a function that waits."""
    return peers.meanwhile(
        functools.partial(peers.ask, peer, "start_rank", container.id, 400)
        for peer in container.peers
    )


def start_head(
    container: protocol.Container,
    options: list[str],
    command: list[str],
    wait_for_peers: Callable[[], object],
) -> "subprocess.Popen[bytes]":
    """Starts the head's container at once, and its command when the peers' containers are up."""
    if not container.peers:
        return system.start([*run_command(container, *options), *command], subprocess.PIPE)
    held = [*run_command(container, "--interactive", *options), *ON_A_LINE, *command]
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as stdin, os.fdopen(writing, "wb", 0) as line:
        process = system.start(held, subprocess.PIPE, stdin)
        try:
            wait_for_peers()
        except Failure:
            line.close()
            # If killed at once, Docker might still make the container, and block the next start.
            system.wait(lambda: process.poll() is not None, 60)
            process.kill()
            process.communicate()
            raise
        line.write(b"\n")
    return process


def start_rank(request: str) -> None:
    """Starts the idle container with this id, in which mpirun will place its ranks."""
    container = stage.load(request)
    _require_no_model(container.slot)
    make_room(container)
    system.run(*run_command(container, "--detach"), "sleep", "infinity", seconds=120)


def _require_no_model(slot: str) -> None:
    unit = releases.units().get(Slot(slot))
    if unit and systemd.is_active(unit):
        raise Absent("It runs a model of its own.")


# The next three RPCs take a slot's name.


def present(request: str) -> bool:
    """Fails unless this host could take a rank."""
    _require_no_model(request)
    docker.containers()
    return True


def has_rank(request: str) -> bool:
    return docker.containers().get(Slot(request).container(group=True)) == "running"


def vacate(request: str) -> bool:
    _require_no_model(request)
    docker.remove(*Slot(request).containers)
    return True


def clear(name: str = "") -> None:
    """Removes a slot's ranks. systemd runs this whenever the unit stops, however it stops.

    In a restart on the same hosts, it leaves them to the next supervisor, which begins by removing
    them. That saves a login to each peer.
    """
    slot, others = Slot(name), []
    with contextlib.suppress(Failure):  # with no readable release, the peers are unknown
        old = _container_of(slot, releases.status(slot).release)
        others = old.peers
        new = _container_of(slot, releases.wanted(slot))
        if new.peers == others and systemd.is_restarting(slot.unit(new.name)):
            return
    remove(slot, others)


def remove(slot: Slot, others: list[str]) -> bool:
    """Removes the slot's containers here and on these peers. Returns whether all answered."""
    with contextlib.suppress(Absent):
        with peers.meanwhile([lambda: peers.ask_all(others, "vacate", slot.name, 8)]) as answers:
            docker.remove(*slot.containers)
        return all(answers()[0])
    return False


def _container_of(slot: Slot, release: str) -> protocol.Container:
    return stage.load(releases.load(slot, release).container)


def vitals(request: float) -> protocol.Vitals:
    return machine.vitals(request)


def port_is_free(port: int, *, host_network: bool) -> bool:
    """Binds as the engine will, without SO_REUSEADDR: sockets in TIME_WAIT block it too."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, not host_network)
        with contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return True
    return False


def drop_closed_connections(port: int) -> None:
    """Ends sockets in TIME_WAIT, which saves up to 60 s. Not every kernel allows it."""
    closed = ("state", "time-wait", "state", "fin-wait-1", "state", "fin-wait-2")
    system.attempt("ss", "--kill", "--tcp", *closed, "sport", "=", f":{port}")
