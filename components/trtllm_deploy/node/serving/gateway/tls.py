"""The gateway's certificate, and the CA that signs it."""

import ipaddress
from pathlib import Path

from ... import protocol
from ...host import system
from ...protocol import paths
from . import FOLDER

AUTHORITY = paths.GATEWAY_DATA / "ca"
DAYS = 825  # the most that macOS and iOS accept
RENEW_SECONDS = 365 * 86400


def authority(folder: Path = AUTHORITY) -> str:
    """The certificate for clients to trust. The CA is made on first use."""
    if not (folder / "root.crt").exists():
        key, certificate = _make(
            "trtllm-deploy gateway CA",
            ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign,cRLSign"],
            ["-days", "3650"],
        )
        system.write(folder / "root.key", key, 0o600)
        system.write(folder / "root.crt", certificate)
    return system.read(folder / "root.crt")


def issue(names: list[str], folder: Path = FOLDER, signer: Path = AUTHORITY) -> str:
    """The certificate for these names, with its key. It is made unless a good one is there."""
    authority(signer)
    file, root = folder / protocol.certificate_file(names), signer / "root.crt"
    checks = (["x509", "-checkend", str(RENEW_SECONDS), "-in"], ["verify", "-CAfile", str(root)])
    if all(system.attempt("openssl", *check, file).returncode == 0 for check in checks):
        return system.read(file)
    key, certificate = _make(
        "trtllm-deploy gateway",
        [f"subjectAltName={','.join(map(_entry, names))}", "extendedKeyUsage=serverAuth"],
        ["-days", str(DAYS), "-CA", root, "-CAkey", signer / "root.key"],
    )
    system.write(file, certificate + key, 0o600)
    return certificate + key


def _make(name: str, extensions: list[str], options: system.Argv) -> tuple[str, str]:
    """A new key and its certificate."""
    request = ["openssl", "req", "-x509", "-config", "/dev/null", "-subj", f"/CN={name}"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", "-"]
    added = [each for extension in extensions for each in ("-addext", extension)]
    both = system.run(*request, *options, *key, *added)
    start = both.index("-----BEGIN CERTIFICATE-----")
    return both[:start], both[start:]


def _entry(name: str) -> str:
    try:
        return f"IP:{ipaddress.ip_address(name)}"
    except ValueError:
        return f"DNS:{name}"
