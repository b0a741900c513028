"""A link's far end: it reports this host's replicas, and keeps their ports open to the link."""

import contextlib
import json
import os
import select
import sys
import time
from dataclasses import dataclass

from ... import protocol
from ...host import ledger, link_key, system
from ...protocol import paths
from .. import wishes
from . import reports
from .reports import Report

ADMITTED = paths.STATE / "admitted"  # a file for each host that links to this one
EXPORTER_PORT = paths.STATE / "exporter-port"


@dataclass(frozen=True)
class Line:
    """One line of `link-report`."""

    report: Report
    ports: list[int]  # that a login made from now on may connect to


def link_admit(request: protocol.Admit) -> dict[str, str]:
    """Returns the user to log in as."""
    part, file = (
        protocol.link_login_part(request.owner),
        ADMITTED / protocol.digest(request.owner),
    )
    ledger.hold(part, request.owner)
    ledger.write(part, file, protocol.encode(request))
    _permit(_ports(reports.here()))
    return {"user": ledger.account().pw_name}


def _ports(report: Report) -> list[int]:
    engines = {port for ports in report.slots.values() for port in ports}
    return sorted({*engines, *map(int, system.read(EXPORTER_PORT).split())})


def _permit(ports: list[int]) -> None:
    for file in ADMITTED.glob("[!.]*"):
        if admit := system.load(protocol.Admit, file):
            link_key.authorize(admit, ports)


def link_report() -> None:
    """Prints a line each second, and at once on a change, for as long as the near end answers.

    An answer may list the on-demand slots, each with whether it is to be awake.
    """
    last, printed, answered = None, 0.0, time.monotonic()
    while (now := time.monotonic()) < answered + reports.SILENCE_SECONDS and _is_admitted():
        report = reports.here()
        line = Line(report, _ports(report))
        if not last or line.ports != last.ports:
            _permit(line.ports)
        if line != last or now > printed + 1:
            print(protocol.encode(line), flush=True)
            last, printed = line, now
        if select.select([sys.stdin], [], [], reports.PAUSE / (2 if report.sleepers else 1))[0]:
            if not (answer := os.read(sys.stdin.fileno(), 4096)):
                return
            answered = time.monotonic()
            with contextlib.suppress(ValueError):  # most answers are an empty line
                wishes.store(dict(json.loads(answer)))


def _is_admitted() -> bool:
    return any(ADMITTED.glob("[!.]*"))
