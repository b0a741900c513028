"""The hub as this host uses it: with the login's own token, and only for the files we need."""

import fnmatch

from .. import protocol
from ..host import jobs
from ..hub import Client
from ..hub.client import BRIEFLY
from ..protocol import Manifest
from . import cache

NEVER_READ = (
    "original/* metal/* onnx/* openvino/* coreml/* "
    "*.gguf *.onnx *.h5 *.msgpack *.ot *.png *.jpg *.gif *.mp4 *.pdf"
)
OTHER_FORMATS = "pytorch_model* consolidated* *.pth training_args.bin"


def client(access: protocol.Hub, patience: float = BRIEFLY) -> Client:
    """A client that falls back on the token that `hf auth login` left on this host."""
    return Client(access, cache.home() / "token", patience, jobs.progress)


def listing(source: protocol.Source, access: protocol.Hub) -> Manifest:
    """The files that we download for a model."""
    return wanted(client(access).files(source))


def wanted(manifest: Manifest) -> Manifest:
    return manifest.only(needed(list(manifest.files)))


def needed(names: list[str]) -> list[str]:
    """Leaves out the files that the engine never reads."""
    skip = NEVER_READ.split()
    if any(fnmatch.fnmatch(name, "model*.safetensors") for name in names):
        skip += OTHER_FORMATS.split()
    return [name for name in names if not any(fnmatch.fnmatch(name, each) for each in skip)]
