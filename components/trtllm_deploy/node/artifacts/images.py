"""Gets an image from its registry once, and from there to the other hosts."""

import contextlib
import dataclasses
import select
import subprocess
import sys
import threading
from functools import partial

from .. import protocol
from ..cluster import nearby, peers
from ..cluster.peers import Remote
from ..host import docker, jobs, ledger, system
from ..protocol.errors import Failure
from . import holds, registry, transfer

PULL_SECONDS = 7 * 24 * 3600  # the peer itself watches for a stall


def pull(request: protocol.Pull) -> dict[str, object]:
    warnings = fetch(request, hold="")
    fingerprint = docker.fingerprint(protocol.local_name(request.image))
    return {"fingerprint": fingerprint, "warnings": warnings}


def fetch(request: protocol.Pull, hold: str = "never staged") -> list[str]:
    """Copies the image from a peer that has it, or else pulls it. Returns warnings.

    `hold` is added to the hold's key. With the default, staging a container does not end the hold,
    which suits an image that no release uses, such as the gateway's.
    """
    name, warnings = protocol.local_name(request.image), []
    holds.hold(name, hold)
    with holds.lock(name):
        if _proved(request):
            return []
        answers = peers.ask_all(request.peers, "has_image", request, docker.UNPACK_SECONDS)
        owners = [peers.member(p) for p, has in zip(request.peers, answers, strict=True) if has]
        note_image(request)
        try:
            for source in owners[:1]:
                what = f"Copying {name} from {source.name}"
                try:
                    transfer.run(what, [*source.routes[0], "save", name], ["docker", "load"])
                    if _proved(request):
                        return []
                    raise Failure(f"{what} left it incomplete.")
                except Failure as error:
                    warnings.append(f"{error}\nIt was pulled from its registry instead.")
            _pull(request)
        finally:
            _disown_if_absent(request)
    return warnings


def _pull(request: protocol.Pull) -> None:
    name = protocol.local_name(request.image)
    if ledger.read().find("image", name) and docker.fingerprint(name) and not _proved(request):
        system.attempt("docker", "rmi", name, seconds=600)  # what a failed load left
        note_image(request)
    registry.pull(request.image)
    if not _proved(request):
        raise Failure(f"{name} is incomplete after a pull. Run `docker rmi {name}`, and try again.")


def _disown_if_absent(request: protocol.Pull) -> None:
    """Takes a missing image out of the ledger: if the user then pulls it, it is theirs."""
    if not docker.fingerprint(protocol.local_name(request.image)):
        for name in _names(request):
            ledger.forget("image", name)


def send_image(request: protocol.Pull) -> dict[str, list[str]]:
    """Copies the image to each peer of the group."""
    sends = (partial(_send_to_peer, request.image, peers.member(each)) for each in request.peers)
    return {"warnings": [each for each in peers.together(sends) if each]}


def _send_to_peer(image: str, peer: Remote) -> str:
    """Returns a warning, or nothing."""
    name, warning = protocol.local_name(image), ""
    if not (fingerprint := docker.fingerprint(name)):
        raise Failure(f"{name} is gone from the head. Run `pulumi up --refresh`.")
    with holds.lock(name, peer.name):
        if _has(peer, image) == fingerprint:
            return ""
        peer.ask("expect_image", protocol.Pull(image))
        try:
            arrived = _copy(image, peer)
        except Failure as error:
            arrived = _let_peer_pull(peer, image, error)
            warning = f"{error}\n{peer.name} pulled it from its registry instead."
    if arrived != fingerprint:
        raise Failure(
            f"{name} differs between the head and {peer.name}. Run `docker rmi {name}` on "
            "the host with the older one and `pulumi up --refresh`, or pin `image` by digest."
        )
    return warning


def share_image(request: protocol.ShareImage) -> dict[str, list[str]]:
    """Copies the image to a host outside the group, if it is near. Otherwise that host pulls."""
    image, other = request.pull.image, nearby.linked(request.host)
    if not other:
        return {}
    fetch(request.pull, hold="")
    try:
        with holds.lock(protocol.local_name(image), other.name):
            if not _has(other, image):
                theirs = other.ask("expect_image", protocol.Pull(image))["architecture"]
                if theirs == docker.architecture():
                    _copy(image, other)
    except Failure as error:
        return {"warnings": [f"{error}\n{other.name} pulls {image} itself instead."]}
    return {}


def _has(other: Remote, image: str) -> object:
    return other.ask("has_image", protocol.Pull(image), docker.UNPACK_SECONDS)


def _copy(image: str, other: Remote) -> object:
    """Returns the fingerprint of what arrived."""
    name = protocol.local_name(image)
    what = f"Copying {name} to {other.name}"
    transfer.run(
        what, ["docker", "save", name], [*other.routes[0], "load"], total=docker.size(name)
    )
    if not (arrived := _has(other, image)):
        raise Failure(f"{what} left it incomplete, as `docker save` can on some versions.")
    return arrived


def _let_peer_pull(peer: Remote, image: str, why: Failure) -> object:
    """Relays the peer's progress, and returns the fingerprint that it ends up with."""
    request, ended = protocol.Pull(image), threading.Event()

    def wait() -> object:
        try:
            return peer.ask("pull_alone", request, PULL_SECONDS)["fingerprint"]
        except Failure as error:
            raise Failure(f"{why}\nThe peer could not pull it either. {error}") from None
        finally:
            ended.set()

    def relay() -> None:
        while not ended.wait(5):
            if line := peer.answer("pull_progress", request):
                jobs.progress(f"On {peer.name}: {line}")

    jobs.progress(f"The copy failed, so {peer.name} is pulling {image}")
    return peers.together([wait, relay])[0]


def pull_alone(request: protocol.Pull) -> object:
    return jobs.follow(_job(request), "pull", dataclasses.asdict(request))


def pull_progress(request: protocol.Pull) -> str:
    return jobs.shown(_job(request))


def _job(request: protocol.Pull) -> str:
    return f"pull-{protocol.digest(request.image)}"


def has_image(request: protocol.Pull) -> str | None:
    holds.hold(protocol.local_name(request.image))
    return _proved(request)


def _proved(request: protocol.Pull) -> str | None:
    """The image's fingerprint, if it is here and runs.

    In the containerd image store, a failed or incomplete `docker load` leaves an image that has
    the right fingerprint and lacks layers.
    """
    name = protocol.local_name(request.image)
    if name != request.image and not docker.fingerprint(name) and docker.fingerprint(request.image):
        system.run("docker", "tag", request.image, name)
    if not (fingerprint := docker.fingerprint(name)) or not docker.runs(name):
        return None
    if (entry := ledger.read().find("image", name)) and not entry.detail:
        ledger.note("host", "image", name, fingerprint)  # so that we notice if the user replaces it
    return fingerprint


def expect_image(request: protocol.Pull) -> dict[str, str]:
    """Holds the image and notes it as ours, before the head or pulumi-docker delivers it."""
    holds.hold(protocol.local_name(request.image))
    note_image(request)
    return {"architecture": docker.architecture()}


def find_image(request: protocol.Pull) -> dict[str, bool]:
    """If Docker does not answer, preflight says why, and nothing is pulled early."""
    with contextlib.suppress(Failure):
        return {"lacking": not any(map(docker.fingerprint, _names(request)))}
    return {"lacking": False}


def begin_pull(request: protocol.Pull) -> dict[str, list[str]]:
    """Has the controller run `pull-early`, which then lasts no longer than the `up`.

    `peers` are those that have the image. The real step copies it from one of them.
    """
    if request.peers or not find_image(request)["lacking"]:
        return {}
    return {"tether": ["pull-early", request.image]}


def pull_early(image: str) -> None:
    """Pulls while the group is still being checked, until stdin closes.

    Docker shares the layers under way with the pull of the real step, which reports any error.
    """
    request = protocol.Pull(image)
    expect_image(request)
    with system.start(["docker", "pull", image], subprocess.DEVNULL) as process:
        system.wait(lambda: process.poll() is not None or _is_closed(), PULL_SECONDS)
        process.kill()
    with holds.lock_file(protocol.local_name(image)) as file, contextlib.suppress(Failure, OSError):
        if holds.try_lock(file):  # otherwise the real step has it in hand
            _disown_if_absent(request)


def _is_closed() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0])


def is_awaited() -> bool:
    """Whether this host lacks an image that the last `up` asked for."""
    return not all(_proved(protocol.Pull(each)) for each in holds.wanted_images() if each)


def remove(name: str) -> None:
    """In Docker's containerd store, removing a digest's name would also remove the user's tags."""
    if docker.identity(name) and not ("@" in name and docker.tags(name)):
        system.run("docker", "rmi", name, seconds=600)


def note_image(request: protocol.Pull) -> None:
    """Notes the image as ours, unless the host has one of that name already."""
    if not any(map(docker.fingerprint, _names(request))):
        for name in _names(request):
            ledger.note("host", "image", name)


def _names(request: protocol.Pull) -> list[str]:
    return sorted({request.image, protocol.local_name(request.image)})
