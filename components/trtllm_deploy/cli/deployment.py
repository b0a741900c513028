"""A deployed stack as its outputs describe it, and the ways to reach its hosts."""

import contextlib
import json
import re
import shlex
import subprocess
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import httpx

from ..inference import openai_api
from ..inference.openai_api import Json
from ..node.protocol.errors import Failure
from ..settings.secrets import api_keys, clean_secret
from ..ssh import openssh, remote_node
from ..ssh.agent import Credentials
from ..vendors import cost
from .project import Config
from .project import pulumi as pulumi

_OUTPUTS = ("model", "endpoint", "enginePort", "logins")


@dataclass(frozen=True)
class Replica:
    name: str  # what clients ask the endpoint for
    model: str  # what the engine calls it
    hosts: list[str]  # the first is the head
    slot: str
    port: int  # the engine's, on the head's loopback: a tunnel to it needs no API key
    aliases: list[str] = field(default_factory=list)
    running: bool = True


@dataclass(frozen=True)
class Deployment:
    """Methods that concern one replica use the first. `select` chooses another."""

    endpoint: str
    replicas: list[Replica]
    hosts: list[Json]
    credentials: Credentials = field(default_factory=Credentials)
    rented: Json = field(default_factory=dict)
    prometheus: str = ""  # its URL on the first host's loopback
    ca_certificate: str | None = None
    api_key: str = field(default="", repr=False)

    @classmethod
    def read(cls, stack: str | None) -> "Deployment":
        with ThreadPoolExecutor() as pool:
            asked = pool.submit(pulumi, "stack", "output", "--json", "--show-secrets", stack=stack)
            config, outputs = Config(stack, reveal=True), json.loads(asked.result())
        return replace(cls.of(outputs, credentials_of(config)), api_key=_api_key(config))

    @classmethod
    def of(cls, outputs: Json, credentials: Credentials) -> "Deployment":
        if not all(outputs.get(name) for name in _OUTPUTS):
            raise Failure(
                f"The stack does not have the outputs {', '.join(_OUTPUTS)}, which a "
                "successful `pulumi up` gives it. Run that, or name another --stack."
            )
        model, endpoint, port, hosts = (outputs[name] for name in _OUTPUTS)
        replicas = [
            Replica(name, each["model"], **place, aliases=each["aliases"], running=each["running"])
            for name, each in outputs.get("models", {}).items()
            for place in each["replicas"]
        ] or [Replica(model, model, [host["name"] for host in hosts], "", port)]  # 0.1.0's outputs
        replicas = [replace(each, port=int(each.port)) for each in replicas]
        replicas.sort(key=lambda each: (not each.running, each.name != model))
        return cls(
            endpoint,
            replicas,
            hosts,
            credentials,
            cost.rented(outputs),
            outputs.get("prometheus", ""),
            outputs.get("caCertificate"),
        )

    @property
    def model(self) -> str:
        return self.replicas[0].name

    def select(self, model: str | None, host: str | None = None) -> "Deployment":
        """Only the replicas that have this name, alias or slot, and that run on this host."""
        chosen = [r for r in self.replicas if model in (None, r.name, r.slot, *r.aliases)]
        if not chosen:
            names = ", ".join(dict.fromkeys(each.name for each in self.replicas))
            raise Failure(f"The stack has no model {model}. It has {names}.")
        if host and not (chosen := [each for each in chosen if host in each.hosts]):
            raise Failure(f"No such model runs on {host}. See `trtllm-deploy status`.")
        return replace(self, replicas=chosen)

    def headed_by(self, host: str) -> dict[str, str]:
        """The models whose engines listen on this host, by slot."""
        return {each.slot: each.name for each in self.replicas if each.hosts[0] == host}

    def session(self, host: str, **options: str) -> openssh.Session:
        login = next(each for each in self.hosts if each["name"] == host)
        return remote_node.connect(login, self.credentials, **options)

    def head(self, **options: str) -> openssh.Session:
        return self.session(self.replicas[0].hosts[0], **options)

    @contextlib.contextmanager
    def connect(self, **options: str) -> Iterator[tuple[httpx.Client, str]]:
        """A client that reaches the engine through a tunnel, and the model's name."""
        with (
            self.head(**options) as session,
            session.tunnel(self.replicas[0].port) as port,
            openai_api.connect(f"http://127.0.0.1:{port}/v1") as client,
        ):
            yield client, self.replicas[0].model

    def status(self, host: Json) -> Json:
        with remote_node.connect(host, self.credentials, **openssh.NO_SECRETS) as session:
            return dict(remote_node.call(session, "status"))

    def logs(self, lines: int, follow: bool) -> Generator[bytes, None, None]:
        mode, slot = "follow" if follow else "", self.replicas[0].slot
        options = [mode, slot] if slot else mode.split()  # 0.1.0's `node` takes no slot
        remote = remote_node.command("logs", str(lines), *options)
        with self.head() as session:
            command, pipe = [*session.command("-n"), shlex.join(remote)], subprocess.PIPE
            with subprocess.Popen(command, stdout=pipe, stderr=pipe) as process:
                try:
                    yield from process.stdout or ()
                    said = process.communicate()[1].decode(errors="replace").strip()
                finally:
                    process.terminate()
            if process.returncode:
                raise (
                    session.explain(said)
                    if process.returncode == openssh.SSH_FAILED
                    else Failure(said)
                )

    def read_file(self, path: str) -> str:
        """A file on the head, from the login's home."""
        with self.head() as session:
            done = session.run("cat", path, seconds=120)
        if done.returncode:
            raise Failure(done.stderr.strip())
        return done.stdout


def credentials_of(config: Config) -> Credentials:
    """The stack's own SSH key, where it has one."""
    secrets, values = config.secrets, []
    for key in ("sshPrivateKey", "sshKeyPassphrase"):
        try:
            values.append(clean_secret(key, secrets[key]) if key in secrets else "")
        except ValueError as error:
            raise Failure(f"{key}: {error}") from None
    return Credentials(*values)


def _api_key(config: Config) -> str:
    """One of the stack's valid keys, by preference one that has no limits under `keys`."""
    secrets = config.secrets
    entries = config.values.get("keys")
    limited = re.findall(r'"name": "([\w-]+)"', json.dumps(entries))
    for _, name in sorted(api_keys(secrets).items(), key=lambda each: each[0] in limited):
        with contextlib.suppress(ValueError):
            return clean_secret(name, secrets[name])
    return ""
