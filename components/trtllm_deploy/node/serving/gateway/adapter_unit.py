"""Runs the adapter for coding agents beside HAProxy, from an archive that the controller sends.

Each version has a unit of its own, so that a new one starts while the old finishes its streams.
"""

import base64
import io
import os
import sys
import zipfile

from ...host import ledger, system, systemd
from ...protocol import paths
from ...protocol.gateway_api import ADAPTER_PID, Adapter
from . import FOLDER

NAME = "trtllm-gateway-adapter"
VERSIONS = paths.STATE / "adapter"
_SETTINGS = (
    f"SyslogIdentifier={NAME}",
    "TimeoutStopSec=1h",
    "LimitNOFILE=20000",
    "CapabilityBoundingSet=",
    "NoNewPrivileges=yes",
    "RestrictAddressFamilies=AF_UNIX",
    "ProtectSystem=full",
    "ProtectHome=yes",
)


def adapter(request: Adapter) -> None:
    ledger.hold("adapter", request.owner)
    ledger.own("adapter", VERSIONS)
    paths.GATEWAY_DATA.mkdir(0o700, parents=True, exist_ok=True)
    FOLDER.mkdir(0o700, exist_ok=True)
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(request.archive))) as archive:
        for name in archive.namelist():
            system.write(VERSIONS / request.version / name, archive.read(name))
    _start(request.version)
    for version in VERSIONS.iterdir():
        if version.name != request.version and _retire(_unit(version.name)):
            system.remove(version)


def _unit(version: str) -> str:
    return f"{NAME}-{version}"


def _start(version: str) -> None:
    unit = _unit(version)

    def has_the_socket() -> bool:
        main = system.run("systemctl", "show", "--value", "--property", "MainPID", unit)
        return main.strip() == system.read(FOLDER / ADAPTER_PID)

    text = systemd.service_text(
        "The trtllm-deploy gateway's adapter for coding agents",
        f"gateway-adapter {version}",
        *_SETTINGS,
    )
    if systemd.state(unit) == "deactivating":  # this version is wanted again before it has ended
        system.attempt("systemctl", "kill", "--signal", "KILL", unit)
    systemd.start_service("adapter", unit, text)
    if not system.wait(has_the_socket, 50):
        log = system.attempt("journalctl", "-u", unit, "-n", "10", "-o", "cat").stdout
        _retire(unit)
        raise system.failed("The gateway's adapter did not start", log)


def _retire(unit: str) -> bool:
    """Lets it end with its last stream. Returns whether it had ended already."""
    ended = systemd.has_stopped(unit)
    system.attempt("systemctl", "--no-reload", "disable", unit)
    system.attempt("systemctl", "--no-block", "stop", unit)
    system.remove(systemd.unit_file(unit))
    ledger.forget("file", systemd.unit_file(unit))
    ledger.forget("service", unit)
    return ended


def gateway_adapter(version: str) -> None:
    """The unit's main process."""
    os.chdir(FOLDER)
    os.execv(sys.executable, [sys.executable, "-IS", str(VERSIONS / version)])
