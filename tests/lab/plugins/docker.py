"""A stand-in for `RemoteImage` of pulumi-docker 5.2.0, on a provider with an ssh:// host.

Like the real one it speaks the daemon's API through `ssh HOST docker system dial-stdio`, so a
registry's password travels in a header and is stored nowhere.
"""

import asyncio
import base64
import http.client
import json
import socket
import subprocess
import urllib.parse
from dataclasses import dataclass
from typing import Any

from .protocol import UNKNOWN, Failure, Properties, Provider, load, proto, reveal

_DEFAULT_TIMEOUT = 20 * 60


@dataclass(frozen=True)
class _Daemon:
    config: Properties
    timeout: float

    def setting(self, name: str, default: Any) -> Any:
        """The SDK sends a provider's structured settings as JSON text."""
        value = self.config.get(name, default)
        return json.loads(value) if isinstance(value, str) else value

    def ping(self) -> None:
        if not self.setting("disableDockerDaemonCheck", False):
            try:
                self._call("GET", "/_ping")
            except Failure as failure:
                raise Failure(f"Error pinging Docker server: {failure}") from None

    def inspect(self, name: str) -> Properties | None:
        status, body = self._call("GET", f"/images/{name}/json")
        if status != 200:
            return None
        image = json.loads(body)
        return {"imageId": image["Id"], "repoDigest": next(iter(image["RepoDigests"]), "")}

    def pull(self, name: str, platform: str) -> Properties:
        """Pulls only what is absent, and drops the errors inside the progress stream."""
        if found := self.inspect(name):
            return found
        tag = "" if ":" in name.rpartition("/")[2] else "latest"
        query = urllib.parse.urlencode({"fromImage": name, "tag": tag, "platform": platform})
        status, body = self._call("POST", f"/images/create?{query}", self._login(name))
        prefix = "Unable to read Docker image into resource: unable to"
        if status != 200:
            cause = f"Error response from daemon: {json.loads(body)['message']}"
            raise Failure(f"{prefix} pull image {name}: error pulling image {name}: {cause}")
        if found := self.inspect(name):
            return found
        raise Failure(f"{prefix} find or pull image {name}")

    def remove(self, name: str, force: bool) -> None:
        status, body = self._call("DELETE", f"/images/{name}?force={int(force)}")
        if status not in (200, 404):
            raise Failure(f"Unable to remove Docker image: {json.loads(body)['message']}")

    def _login(self, image: str) -> dict[str, str]:
        first, slash, _ = image.partition("/")
        named = slash and ("." in first or ":" in first or first == "localhost")
        registry = first if named else "registry-1.docker.io"
        for entry in self.setting("registryAuth", []):
            if entry["address"].split("://")[-1].split("/")[0] == registry:
                login = {key: entry.get(key, "") for key in ("username", "password")}
                return login | {"serveraddress": f"https://{registry}"}
        return {}

    def _ssh(self) -> list[str]:
        url = urllib.parse.urlsplit(self.config.get("host", ""))
        if url.scheme != "ssh" or not url.hostname or url.password or url.query:
            raise Failure("the stand-in plugin needs a provider with host=ssh://[user@]host[:port]")
        user = ["-l", urllib.parse.unquote(url.username)] if url.username else []
        port = ["-p", str(url.port)] if url.port else []
        options = [*self.setting("sshOpts", []), "-o", "ConnectTimeout=30", "-T", *user, *port]
        return ["ssh", *options, "--", url.hostname, "docker", "system", "dial-stdio"]

    def _call(
        self, method: str, path: str, login: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        command, api = self._ssh(), http.client.HTTPConnection("docker")
        api.sock, pipe = socket.socketpair()
        api.sock.settimeout(self.timeout)
        with pipe:
            end = pipe.fileno()
            ssh = subprocess.Popen(
                command, stdin=end, stdout=end, stderr=subprocess.PIPE, start_new_session=True
            )
        header = base64.urlsafe_b64encode(json.dumps(login or {}).encode()).decode()
        try:
            api.request(method, path, headers={"X-Registry-Auth": header})
            reply = api.getresponse()
            return reply.status, reply.read()
        except TimeoutError:
            raise Failure("context deadline exceeded") from None
        except (OSError, http.client.HTTPException):
            said = ssh.communicate()[1].decode(errors="replace")
            raise Failure(
                f"error during connect: command [{' '.join(command)}] has exited with "
                f"exit status {ssh.returncode}: stderr={said}"
            ) from None
        finally:
            api.close()
            ssh.terminate()
            ssh.wait()


class RemoteImage(Provider):
    version = "5.2.0"
    resource_type = "docker:index/remoteImage:RemoteImage"
    outputs = ("imageId", "repoDigest")
    replaced_by = ("name", "platform", "pullTriggers", "triggers")

    def check(self, inputs: Properties) -> Properties:
        if "build" in inputs:
            raise Failure("the stand-in plugin does not build images")
        return inputs

    async def Create(self, request: Any) -> Any:
        inputs = load(request.properties)
        if request.preview:
            return proto.CreateResponse(properties=inputs | dict.fromkeys(self.outputs, UNKNOWN))
        found = await self._pull(inputs, request.timeout)
        identity = found["imageId"] + reveal(inputs["name"])
        return proto.CreateResponse(id=identity, properties=inputs | found)

    async def Update(self, request: Any) -> Any:
        inputs, old = load(request.news), load(request.olds)
        if request.preview:
            return proto.UpdateResponse(properties=inputs | {key: old[key] for key in self.outputs})
        return proto.UpdateResponse(properties=inputs | await self._pull(inputs, request.timeout))

    async def Read(self, request: Any) -> Any:
        state, daemon = load(request.properties), await self._daemon(0)
        found = await asyncio.to_thread(daemon.inspect, reveal(state["name"]))
        if found is None:
            return proto.ReadResponse()
        return proto.ReadResponse(id=request.id, properties=state | found, inputs=request.inputs)

    async def Delete(self, request: Any) -> None:
        state, daemon = reveal(load(request.properties)), await self._daemon(request.timeout)
        if not state.get("keepLocally"):
            await asyncio.to_thread(daemon.remove, state["name"], state.get("forceRemove", False))

    async def _pull(self, inputs: Properties, timeout: float) -> Properties:
        plain, daemon = reveal(inputs), await self._daemon(timeout)
        return await asyncio.to_thread(daemon.pull, plain["name"], plain.get("platform", ""))

    async def _daemon(self, timeout: float) -> _Daemon:
        daemon = _Daemon(self.config, timeout or _DEFAULT_TIMEOUT)
        await asyncio.to_thread(daemon.ping)
        return daemon


if __name__ == "__main__":
    RemoteImage().serve()
