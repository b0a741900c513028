"""A deployed stack as its outputs describe it, and the way to its hosts."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from ..node import protocol
from ..node.protocol.capabilities import Capabilities
from ..node.protocol.errors import Failure
from ..settings.secrets import DEFAULT_LABEL, api_keys, clean_secret
from ..ssh import openssh, remote_node
from ..ssh.agent import Credentials
from .project import Config, pulumi

Json = dict[str, Any]

# The phases of an on-demand model that does not serve, and is well.
RESTING = ("asleep", "asking", "loading", "stopping")
_OUTPUTS = ("model", "models", "endpoint", "logins")


@dataclass(frozen=True)
class Replica:
    name: str  # what clients ask the endpoint for
    model: str  # what the engine calls it
    hosts: list[str]  # the first is the head
    slot: str
    port: int  # the engine's, on the head's loopback: a tunnel to it needs no API key
    aliases: list[str] = field(default_factory=list)
    running: bool = True
    capabilities: Capabilities = field(default_factory=Capabilities)
    on_demand: bool = False

    @property
    def paused(self) -> str:
        """What to tell someone who asks for it while it has `running: false`."""
        return f"{self.name} is paused by `running: false`. Set that to true, and run `pulumi up`."


@dataclass(frozen=True)
class Deployment:
    endpoint: str
    replicas: list[Replica]  # the default model's come first
    hosts: list[Json]
    credentials: Credentials = field(default_factory=Credentials)
    rented: Json = field(default_factory=dict)
    prometheus: str = ""  # its URL on the first host's loopback
    ca_certificate: str | None = None
    agents: bool = False  # the gateway serves the APIs of coding agents
    keys: dict[str, str] = field(default_factory=dict, repr=False)  # by label, the freest first

    @classmethod
    def read(cls, stack: str | None) -> "Deployment":
        with ThreadPoolExecutor() as pool:
            asked = pool.submit(pulumi, "stack", "output", "--json", "--show-secrets", stack=stack)
            config, outputs = Config(stack, reveal=True), json.loads(asked.result())
        return replace(cls.of(outputs, credentials_of(config)), keys=_keys(config))

    @classmethod
    def of(cls, outputs: Json, credentials: Credentials) -> "Deployment":
        if missing := [name for name in _OUTPUTS if not outputs.get(name)]:
            raise Failure(
                f"The stack lacks outputs that a successful `pulumi up` gives it: "
                f"{', '.join(missing)}. Run that, or name another --stack."
            )
        replicas = [
            _replica(name, model, place)
            for name, model in outputs["models"].items()
            for place in model["replicas"]
        ]
        replicas.sort(key=lambda each: _rank(each, outputs["model"]))
        return cls(
            outputs["endpoint"],
            replicas,
            outputs["logins"],
            credentials,
            outputs.get("rented", {}),
            outputs.get("prometheus", ""),
            outputs.get("caCertificate"),
            outputs.get("agents", False),
        )

    @property
    def model(self) -> str:
        return self.replicas[0].name

    @property
    def first_host(self) -> str:
        """It runs the gateway and Prometheus."""
        return str(self.hosts[0]["name"])

    @property
    def port(self) -> int:
        """The endpoint's, on the first host."""
        url = urlsplit(self.endpoint)
        return url.port or (443 if url.scheme == "https" else 80)

    @property
    def has_gateway(self) -> bool:
        engines = {(each.hosts[0], each.port) for each in self.replicas}
        return (self.first_host, self.port) not in engines

    def select(self, model: str | None, host: str | None = None) -> list[Replica]:
        """The replicas that have this name, alias or slot, and that run on this host."""
        chosen = [r for r in self.replicas if model in (None, r.name, r.slot, *r.aliases)]
        if not chosen:
            names = ", ".join(dict.fromkeys(each.name for each in self.replicas))
            raise Failure(f"The stack has no model {model}. It has {names}.")
        if host and not (chosen := [each for each in chosen if host in each.hosts]):
            raise Failure(f"No such model runs on {host}. See `trtllm-deploy status`.")
        return chosen

    def running(self, model: str | None) -> Replica:
        """A replica of the named or the default model, which must not be paused."""
        if not (replica := self.select(model)[0]).running:
            raise Failure(replica.paused)
        return replica

    def headed_by(self, host: str) -> dict[str, str]:
        """The models whose engines listen on this host, by slot."""
        return {each.slot: each.name for each in self.replicas if each.hosts[0] == host}

    def session(self, host: str, **options: str) -> openssh.Session:
        login = next(each for each in self.hosts if each["name"] == host)
        return remote_node.connect(login, self.credentials, **options)


def _replica(name: str, model: Json, place: Json) -> Replica:
    return Replica(
        name,
        model["model"],
        place["hosts"],
        place["slot"],
        int(place["port"]),
        model["aliases"],
        model["running"],
        protocol.decode(Capabilities, model.get("capabilities", {})),
        model.get("load") == protocol.ON_DEMAND,
    )


def _rank(replica: Replica, first: str) -> tuple[bool, ...]:
    """The default model is the first that runs and can chat."""
    return not replica.running, replica.capabilities.task != "generate", replica.name != first


def credentials_of(config: Config) -> Credentials:
    """The stack's own SSH key, where it has one."""
    secrets, values = config.secrets, []
    for key in ("sshPrivateKey", "sshKeyPassphrase"):
        try:
            values.append(clean_secret(key, secrets[key]) if key in secrets else "")
        except ValueError as error:
            raise Failure(f"{key}: {error}") from None
    return Credentials(*values)


def _keys(config: Config) -> dict[str, str]:
    """The valid keys. Those with no limits under `keys` come first, led by `apiKey`."""
    secrets, keys, entries = config.secrets, {}, config.values.get("keys")
    entries = entries if isinstance(entries, list) else []
    limited = [each.get("name") for each in entries if isinstance(each, dict)]
    labels = api_keys(secrets)
    for label in sorted(labels, key=lambda label: (label in limited, label != DEFAULT_LABEL)):
        with contextlib.suppress(ValueError):
            keys[label] = clean_secret(labels[label], secrets[labels[label]])
    return keys
