"""Pulumi's resource provider protocol, as far as the stand-ins share it."""

import asyncio
import importlib
import importlib.util
import os
import signal
import sys
import types
from collections.abc import Awaitable, Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import empty_pb2, json_format

Properties = dict[str, Any]

UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"
_SIGNATURE, _SECRET = "4dabf18193072939515e22adb298388d", "1b47061264138c4ac30d75fd1eb44270"
_UNLIMITED = [("grpc.max_receive_message_length", -1)]


def _messages(name: str) -> Any:
    """One of the SDK's protobuf modules, without the second that importing the SDK takes."""
    sdk = importlib.util.find_spec("pulumi")
    assert sdk and sdk.origin
    package = sys.modules.setdefault("pulumi_proto", types.ModuleType("pulumi_proto"))
    package.__path__ = [str(Path(sdk.origin).parent / "runtime/proto")]
    return importlib.import_module(f"pulumi_proto.{name}_pb2")


proto, _plugin, _engine = _messages("provider"), _messages("plugin"), _messages("engine")


class Failure(Exception):
    """The operation failed, with the text that the real plugin gives."""


def load(struct: Any) -> Properties:
    return dict(json_format.MessageToDict(struct))


def is_secret(value: Any) -> bool:
    return isinstance(value, dict) and value.get(_SIGNATURE) == _SECRET


def secret(value: Any) -> Any:
    return value if is_secret(value) else {_SIGNATURE: _SECRET, "value": value}


def reveal(value: Any) -> Any:
    if is_secret(value):
        return reveal(value["value"])
    if isinstance(value, dict):
        return {key: reveal(item) for key, item in value.items()}
    return [reveal(item) for item in value] if isinstance(value, list) else value


def _changes(path: str, old: Any, new: Any) -> Iterator[tuple[str, str]]:
    """Each differing path, with its kind. A secret differs as a whole."""
    if old == new:
        return
    if isinstance(old, list) and isinstance(new, list):
        before, after = dict(enumerate(old)), dict(enumerate(new))
        for index in before.keys() | after.keys():
            yield from _changes(f"{path}[{index}]", before.get(index), after.get(index))
    elif all(isinstance(value, dict) and not is_secret(value) for value in (old, new)):
        for key in old.keys() | new.keys():
            yield from _changes(f"{path}.{key}", old.get(key), new.get(key))
    else:
        yield path, "ADD" if old is None else "DELETE" if new is None else "UPDATE"


class Provider:
    """Serves one resource type. Methods with the protocol's names answer its calls."""

    version: str
    resource_type: str
    outputs: Collection[str]
    replaced_by: Collection[str]

    def __init__(self) -> None:
        self.config: Properties = {}
        self._channel: Any = None

    async def GetPluginInfo(self, request: Any) -> Any:
        return _plugin.PluginInfo(version=self.version)

    async def Configure(self, request: Any) -> Any:
        self.config = reveal(load(request.args))
        return proto.ConfigureResponse(acceptSecrets=True, supportsPreview=True)

    async def Check(self, request: Any) -> Any:
        if request.type != self.resource_type:
            raise Failure(f"the stand-in plugin has {self.resource_type} only, not {request.type}")
        return proto.CheckResponse(inputs=self.check(load(request.news)))

    def check(self, inputs: Properties) -> Properties:
        return inputs

    async def Diff(self, request: Any) -> Any:
        old, new = load(request.olds), load(request.news)
        reply = proto.DiffResponse(changes="DIFF_NONE", hasDetailedDiff=True)
        for key in sorted({*old, *new} - {*self.outputs, *request.ignoreChanges}):
            replaces = key in self.replaced_by
            changes = dict(_changes(key, old.get(key), new.get(key)))
            for path, kind in changes.items():
                reply.detailedDiff[path].kind = f"{kind}_REPLACE" if replaces else kind
            if changes:
                reply.changes = "DIFF_SOME"
                reply.diffs.append(key)
                reply.replaces.extend([key] if replaces else [])
        return reply

    async def Cancel(self, request: Any) -> Any:
        return empty_pb2.Empty()

    async def log(self, urn: str, message: str, severity: str = "INFO") -> None:
        """Shows a line beside the resource. At the lowest severity it is passing status text."""
        self._channel = self._channel or grpc.aio.insecure_channel(sys.argv[-1])
        entry = _engine.LogRequest(
            severity=severity, message=message, urn=urn, ephemeral=severity == "INFO"
        )
        await self._channel.unary_unary("/pulumirpc.Engine/Log")(entry.SerializeToString())

    def serve(self) -> None:
        signal.signal(signal.SIGINT, lambda *_: os._exit(0))
        asyncio.run(self._serve())

    async def _serve(self) -> None:
        service = proto.DESCRIPTOR.services_by_name["ResourceProvider"]
        handlers = {
            method.name: _handler(getattr(self, method.name), method.input_type.name)
            for method in service.methods
            if hasattr(self, method.name)
        }
        calls = grpc.method_handlers_generic_handler(service.full_name, handlers)
        server = grpc.aio.server(handlers=[calls], options=_UNLIMITED)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        engine = os.getppid()
        print(port, flush=True)
        while os.getppid() == engine:  # A test that kills the engine leaves no plugin behind.
            await asyncio.sleep(1)
        os._exit(0)


def _handler(method: Callable[[Any], Awaitable[Any]], request_type: str) -> Any:
    async def call(data: bytes, context: Any) -> bytes:
        request = getattr(proto, request_type, empty_pb2.Empty).FromString(data)
        try:
            reply = await method(request) or empty_pb2.Empty()
        except Failure as failure:
            await context.abort(grpc.StatusCode.UNKNOWN, str(failure))
        return bytes(reply.SerializeToString())

    return grpc.unary_unary_rpc_method_handler(call)
