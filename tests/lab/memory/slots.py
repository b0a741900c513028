"""Shorthands for the tests of several models on in-memory hosts."""

import dataclasses

from trtllm_deploy.node import protocol

from . import requests

GIB = 2**30
PORTS = {"chat": 10001, "small": 10002, "new": 10003, "chat.2": 10004, "": 8000}


def settings(slot, *, share=30 * GIB, gpu=0, **more):
    container = {"slot": slot, "gpus": [gpu], "memory_share": share}
    return {"name": slot, "port": PORTS[slot], "container": container, **more}


def deploy(host, slot, **more):
    return host.deploy(**settings(slot, **more))


def place(slot, share=30 * GIB, gpu=0, **more):
    return protocol.Place(slot, [gpu], share, **{"port": PORTS[slot], "name": slot} | more)


def assign(host, *slots):
    places = [place(each) if isinstance(each, str) else each for each in slots]
    found = host.verb("assign", protocol.Assign(protocol.Assignment(places)))["obstacles"]
    return {slot: [each["slot"] for each in others] for slot, others in found.items()}


def begin(host, slot, verb="activate", **more):
    """Stages a change, and returns the process that makes it."""
    container, activate = requests.model(host, **settings(slot, **more))
    host.verb("stage", container)
    for peer in more.get("peers", ()):
        peer.verb("stage", dataclasses.replace(container, peers=[]))
    return host.start(verb, activate, job=f"activate-{slot}", container=container.id)


def starts(host):
    return [each.name.removeprefix("trtllm-model-") for each in host.docker.starts]


def takes_requests(host, slot):
    return host.module("serving.releases").serving().get(slot) == PORTS[slot]
