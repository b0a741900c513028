"""Finds drift: where the host differs from its ledger. It changes nothing."""

from collections.abc import Iterator

from .. import protocol
from ..artifacts import cache, holds, weights
from ..host import docker, ledger, system
from ..protocol import paths
from ..protocol.errors import Failure
from ..serving import sharing, stage
from .kinds import KINDS


def inspect() -> dict[str, list[str]]:
    try:
        entries = [each for each in ledger.read().entries if each.kind in KINDS]
        findings = [finding for each in entries for finding in KINDS[each.kind].check(each)]
        if not system.load(protocol.Ledger, paths.LEDGER):
            findings.append(f"{paths.LEDGER} was removed or damaged")
        findings += [f"gc removed {name} before it had served" for name in holds.lost()]
        for container in filter(None, map(stage.staged, sharing.wanted_slots())):
            findings += _check(container)
        return {"findings": list(dict.fromkeys(findings))}
    except Failure as error:
        return {"findings": [str(error)]}


def _check(container: protocol.Container) -> Iterator[str]:
    if docker.fingerprint(container.image) != container.fingerprint:
        yield f"the image {container.image} was removed or replaced"
    for model in filter(None, (container.model, container.draft)):
        if gaps := cache.gaps(model):
            yield f"{model.model} lacks {gaps[0]}"
    is_head = not container.hostfile or container.peers
    if container.model.harmony and is_head and not weights.has_vocabulary():
        yield "the harmony vocabulary is missing"
