"""The lab's certificate authority, which only its hosts and images trust."""

from dataclasses import dataclass
from pathlib import Path

from .system import cached, run

# Each site has an address of its own, from a range that is reserved for documentation.
SITES = {
    "nvcr.io": "203.0.113.10",
    "registry-1.docker.io": "203.0.113.11",
    "registry.example.com": "203.0.113.12",
    "huggingface.co": "203.0.113.13",
    "openaipublic.blob.core.windows.net": "203.0.113.14",
}


@dataclass(frozen=True)
class Certificates:
    authority: Path
    certificate: Path
    key: Path


def certificates() -> Certificates:
    folder = cached("certificates", SITES, _issue)
    return Certificates(folder / "ca.pem", folder / "sites.pem", folder / "sites.key")


def _issue(folder: Path) -> None:
    def issue(name: str, extensions: list[str], *signer: str | Path) -> None:
        request = "openssl req -x509 -days 3650 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        files = ["-keyout", f"{folder}/{name}.key", "-out", f"{folder}/{name}.pem"]
        added = [word for extension in extensions for word in ("-addext", extension)]
        run(*request.split(), "-subj", f"/CN=lab {name}", *signer, *files, *added)

    issue("ca", ["keyUsage=critical,keyCertSign"])
    names = ",".join(f"DNS:{name}" for name in SITES)
    extensions = [f"subjectAltName={names}", "basicConstraints=critical,CA:FALSE"]
    issue("sites", extensions, "-CA", folder / "ca.pem", "-CAkey", folder / "ca.key")
    (folder / "ca.key").unlink()
