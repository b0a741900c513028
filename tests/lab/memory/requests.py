"""Requests as the components make them, for a model that needs no download."""

import dataclasses

from trtllm_deploy.node import protocol

IMAGE = "nvcr.io/nvidia/tensorrt-llm/release:1.2.1"
LIMITS = {"stall_seconds": 20, "silence_seconds": 5, "start_seconds": 10, "max_restarts": 3}


def model(
    host, *, name="tiny", port=8000, env=None, peers=(), limits=None, container=None, **activate
):
    """Puts the image and a model's folder in place, and returns the requests to stage and activate.

    `peers` are other hosts, on each of which the same container has to be staged. `container`
    has more fields of protocol.Container, such as its slot.
    """
    folder = f"/models/{name}"
    for each in (host, *peers):
        each.docker.images.add(IMAGE)
        for file in ("config.json", "model.safetensors"):
            each.write(f"{folder}/{file}", "{}")
    fields = container or {}
    container = protocol.Container(
        id="",
        name=protocol.Slot(fields.get("slot", "")).container(group=bool(peers)),
        image=IMAGE,
        fingerprint=host.module("host.docker").fingerprint(IMAGE),
        arguments=["--gpus", "all", "--network", "host" if peers else protocol.NETWORK],
        model=protocol.Weights(folder),
        hostfile="".join(f"{each.address} slots=1\n" for each in peers and (host, *peers)),
        peers=[each.address for each in peers],
        **fields,
    )
    command = ["trtllm-serve", name, "--port", str(port)]
    request = {
        "owner": "model",
        "server": protocol.Server(name, IMAGE, port, command, "{}\n", env or {}),
        "limits": protocol.Limits(**LIMITS | (limits or {})),
        "running": True,
    }
    return dataclasses.replace(container, id=protocol.digest(container)), request | activate
