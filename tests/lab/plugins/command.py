"""A stand-in for `remote.Command` of pulumi-command 1.2.1."""

import functools
import os
import warnings
from typing import Any

from .protocol import UNKNOWN, Failure, Properties, Provider, is_secret, load, proto, reveal, secret

_TEXT_INPUTS = ("create", "update", "delete", "stdin", "logging")


class Command(Provider):
    version = "1.2.1"
    resource_type = "command:remote:Command"
    outputs = ("stdout", "stderr")
    replaced_by = ("triggers",)

    def check(self, inputs: Properties) -> Properties:
        for key in _TEXT_INPUTS:
            if not isinstance(reveal(inputs.get(key, "")), str):
                raise Failure(f"Field '{key}' on 'remote.CommandInputs' must be a 'string'")
            if is_secret(inputs.get(key)) and reveal(inputs[key]) == UNKNOWN:
                inputs[key] = secret("")
        connection = reveal(inputs.get("connection", {}))
        if connection != UNKNOWN and "host" not in connection:
            raise Failure("Missing required field 'host' on 'remote.Connection'")
        return inputs

    async def Create(self, request: Any) -> Any:
        state = await self._apply(request, load(request.properties), {}, "create")
        return proto.CreateResponse(id=request.name + os.urandom(4).hex(), properties=state)

    async def Update(self, request: Any) -> Any:
        inputs = load(request.news)
        script = "update" if "update" in inputs else "create"
        state = await self._apply(request, inputs, load(request.olds), script)
        return proto.UpdateResponse(properties=state)

    async def Read(self, request: Any) -> Any:
        return proto.ReadResponse(
            id=request.id, properties=request.properties, inputs=request.inputs
        )

    async def Delete(self, request: Any) -> None:
        await self._run(request.urn, load(request.properties), "delete")

    async def _apply(
        self, request: Any, inputs: Properties, old: Properties, script: str
    ) -> Properties:
        if request.preview:
            return inputs | dict.fromkeys(self.outputs, UNKNOWN)
        state = inputs | {name: reveal(old.get(name, "")) for name in self.outputs}
        return state | await self._run(request.urn, state, script)

    async def _run(self, urn: str, state: Properties, script: str) -> Properties:
        if script not in state:
            return {}
        with warnings.catch_warnings():  # asyncssh mentions ciphers that cryptography deprecates.
            warnings.simplefilter("ignore")
            from . import session  # Slow to import, and most runs of the plugin never dial.

        plain = reveal(state)
        return await session.run(plain[script], plain, functools.partial(self.log, urn))


if __name__ == "__main__":
    Command().serve()
