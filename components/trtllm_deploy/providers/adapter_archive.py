"""Sends the adapter for coding agents to the gateway's host, with the libraries that it needs.

They are pure Python, and come from this machine's own environment, so the host needs no package
index and any architecture will do. As with `node`, the archive is too large for a Command's stdin.
"""

import base64
import functools
import importlib.util
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from ..node import protocol
from ..node.protocol import gateway_api
from ..ssh import remote_node
from . import base
from .base import Props, Sender, plainly

_LIBRARIES = ("llm_rosetta", "h11", "typing_extensions")
_UNUSED = ("llm_rosetta/gateway/", "llm_rosetta/observability/")
_PACKAGES = ("trtllm_deploy", "trtllm_deploy/node", "trtllm_deploy/node/protocol")


class AdapterProvider(Sender):
    def send(self, props: Props) -> None:
        request = gateway_api.Adapter(
            props["owner"], version(), base64.b64encode(archive()).decode()
        )
        with plainly(), base.session(props) as session:
            remote_node.call(session, "adapter", request, seconds=180)


@functools.cache
def version() -> str:
    return protocol.digest(_sources())


def archive() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, text in _sources().items():
            zipped.writestr(name, text)
    return buffer.getvalue()


@functools.cache
def _sources() -> dict[str, str]:
    sources = {f"{package}/__init__.py": "" for package in _PACKAGES}
    sources["__main__.py"] = "from trtllm_deploy.adapter import process\nprocess.main()\n"
    for module in ("trtllm_deploy.adapter", gateway_api.__name__, *_LIBRARIES):
        sources |= {name: file.read_text("utf-8") for name, file in _files(module)}
    return sources


def _files(module: str) -> Iterator[tuple[str, Path]]:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    origin = Path(spec.origin)
    top = origin.parent if spec.submodule_search_locations else origin
    root = top.parents[module.count(".")]
    for file in sorted(top.rglob("*")) if top.is_dir() else [top]:
        name = file.relative_to(root).as_posix()
        if file.suffix in (".py", ".yaml") and not name.startswith(_UNUSED):
            yield name, file
