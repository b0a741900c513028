"""Turns JSON output off for a model with which the engine would not start."""

import dataclasses

from .. import protocol
from ..artifacts import cache
from ..protocol import support
from ..protocol.capabilities import JSON_OUTPUT
from ..protocol.checkpoint import Checkpoint


def allowed(server: protocol.Server, weights: protocol.Weights) -> protocol.Server:
    """Only the default is dropped. A backend that the user named stays."""
    if JSON_OUTPUT not in server.options:
        return server
    model = Checkpoint.on_disk(weights.model, cache.folder_of(weights))
    if not support.unguided(model, server.image):
        return server
    return dataclasses.replace(server, options=server.options.replace(JSON_OUTPUT, ""))
