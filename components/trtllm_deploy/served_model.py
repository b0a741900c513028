"""A model behind an OpenAI-compatible endpoint that stays up."""

import functools
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pulumi

from .client import ssh_config
from .client.ssh_config import Login
from .node import docker, spec
from .plan import container as container_plan
from .plan import gateway as gateway_plan
from .plan import server as server_plan
from .providers.ready import ReadyProvider
from .settings import (
    Eagle3,
    Gateway,
    Limits,
    Serve,
    Target,
    check_engine,
    check_topology,
    clean_options,
    image_version,
    model_reference,
)
from .settings.secrets import clean_secret
from .step import Cleanup, Dynamic, Step, combine, plainly, require, stamp
from .trtllm_container import TrtllmContainer


@dataclass(frozen=True)
class Lan:
    """Serves the inference routes to whoever has the key. The engine stays on loopback."""

    api_key: pulumi.Input[str]
    gateway: Gateway = field(default_factory=Gateway)


@dataclass(frozen=True)
class Open:
    """Serves every route, with no key, to anyone who can reach the head."""


class _Ready(Dynamic, module="trtllm", name="Ready"):
    model: pulumi.Output[str]
    tokensPerStep: pulumi.Output[float]


class ServedModel(pulumi.ComponentResource):
    """Fetches the weights while the old model serves, then switches, or rolls back and fails.

    Args:
        model: A hub id, or a folder that every host has.
        options: TensorRT-LLM's own YAML, in its own spelling.
        expose: Default: loopback only, for `tunnel` to reach.
        running: False frees the GPUs and keeps all else.
    """

    endpoint: pulumi.Output[str]
    """The base URL, which ends in `/v1`."""
    model: pulumi.Output[str]
    """The name to put in requests."""
    tunnel: pulumi.Output[str]
    """An `ssh -L` line that brings the engine's port to this machine."""
    ca_certificate: pulumi.Output[str] | None = None
    """With TLS, the certificate for clients to trust."""

    def __init__(
        self,
        name: str,
        *,
        container: TrtllmContainer,
        model: str,
        revision: str | None = None,
        speculative: Eagle3 | None = None,
        serve: Serve | None = None,
        options: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
        expose: Lan | Open | None = None,
        running: bool = True,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("trtllm:index:ServedModel", name, None, opts)
        self._prefix, self._container, self._head = name, container, container.hosts[0]
        nodes, is_open, limits = len(container.hosts), isinstance(expose, Open), limits or Limits()
        serve = (serve or Serve()).sized(nodes)
        with plainly():
            source, options = (
                spec.Source(model_reference(model), revision or "main"),
                clean_options(options or {}),
            )
            for host in container.hosts:
                host.reserve(name)
        require(check_topology(serve, nodes))
        accepted = self._check_options(serve, options, speculative)

        main, sent = self._bring("model", source, accepted)
        draft = None
        if draft_source := server_plan.draft_source(speculative, options):
            draft, more = self._bring("draft", draft_source, main)  # one at a time on the uplink
            sent += more
        wanted = functools.partial(
            container_plan.Wanted,
            container.image,
            env=container.env,
            mounts=container.mounts,
            port=serve.port,
            ranks=serve.ranks,
            is_open=is_open,
        )
        planned = combine(
            lambda fingerprint, main, draft, members: container_plan.containers(
                wanted(fingerprint, model=main, draft=draft), members
            ),
            container.fingerprint,
            main,
            draft,
            container.members,
        )
        staged = [
            Step(
                f"{name}-stage-{host.name}",
                host,
                "stage",
                planned[index],
                parent=self,
                waits_for=[*container.on_all, *sent],
                after=[container.epoch],
            )
            for index, host in enumerate(container.hosts)
        ]

        merged = server_plan.engine_options(speculative, options)
        server = server_plan.server(
            source.model, container.image, serve, merged, nodes=nodes, is_open=is_open
        )
        request = {
            "owner": name,
            "server": server,
            "limits": spec.Limits(**limits.model_dump()),
            "running": running,
        }
        identity = planned.apply(lambda each: each[0].id)
        cleanup = Cleanup(
            f"{name}-cleanup",
            self._head,
            "model",
            name,
            parent=self,
            intent=stamp(request, identity),
            waits_for=staged,
        )
        activate = Step(
            f"{name}-activate",
            self._head,
            "activate",
            request,
            parent=self,
            after=[cleanup.serial, container.epoch],
            job="activate",
            fields={"container": identity},
        )

        self.model = activate.result.apply(lambda _: server.model)
        if running:
            self.model = self._prove(
                server, activate, limits, speculates="speculative_config" in merged
            )
        self.tunnel = self._head.login.apply(lambda login: _tunnel(login, serve.port))
        base = self._head.login.apply(
            lambda login: _url("http", login.host.address if is_open else "127.0.0.1", serve.port)
        )
        if isinstance(expose, Lan):
            base = self._front(expose, serve.port, activate)
        self.endpoint = combine(lambda url, _ready: str(url), base, self.model)
        self.register_outputs(
            {"endpoint": self.endpoint, "model": self.model, "tunnel": self.tunnel}
        )

    def _check_options(
        self, serve: Serve, options: Mapping[str, Any], speculative: Eagle3 | None
    ) -> pulumi.Input[None]:
        """At once against the tag's version or, if it has none, later against the image's own."""
        tagged = image_version(self._container.image)
        require(check_engine(tagged, serve, options, speculative))

        def check(version: str | None) -> None:
            found = check_engine(version, serve, options, speculative)
            require(found)
            for warning in found.warnings:
                pulumi.log.warn(warning, self)

        return None if tagged else self._container.version.apply(check)

    def _bring(
        self, role: str, source: spec.Source, turn: pulumi.Input[object]
    ) -> tuple[pulumi.Output[spec.Weights], list[Step]]:
        """Gets a model onto every host, starting once `turn` is known."""
        container, head = self._container, self._head
        request = combine(
            lambda hub, peers, _: spec.Fetch(
                source, docker.local_name(container.image), hub, peers
            ),
            head.hub,
            container.peers,
            turn,
        )
        step = functools.partial(Step, parent=self, after=[container.epoch])
        fetch = step(
            f"{self._prefix}-fetch-{role}",
            head,
            "fetch",
            request,
            waits_for=[container.on_head],
            job=f"fetch-{role}",
        )
        weights = fetch.result.apply(lambda result: spec.decode(spec.Weights, result))
        sent = [
            step(
                f"{self._prefix}-send-{role}-{host.name}",
                head,
                "send-weights",
                combine(spec.Send, weights, container.peers[index]),
                job=f"send-{role}-{index}",
            )
            for index, host in enumerate([] if source.is_folder else container.hosts[1:])
        ]
        return weights, sent

    def _prove(
        self, server: spec.Server, activate: Step, limits: Limits, *, speculates: bool
    ) -> pulumi.Output[str]:
        props = {
            "model": server.model,
            "port": server.port,
            "seconds": max(60, limits.stall_seconds),
            "launched": activate.result["launched"],
            "tokensPerStep": None,
        }
        ready = _Ready(
            ReadyProvider(),
            f"{self._prefix}-ready",
            self._head,
            props,
            pulumi.ResourceOptions(parent=self),
        )

        def report(accepted: float) -> None:
            if accepted > 1:
                pulumi.log.info(f"Speculation is active: {accepted:.2f} tokens per step.", self)
            else:
                pulumi.log.warn(
                    "Speculation is set up, but no draft was accepted in a test reply. Check that "
                    "the draft model was made for this model.",
                    self,
                )

        if speculates and not pulumi.runtime.is_dry_run():
            ready.tokensPerStep.apply(report)
        return ready.model

    def _front(self, lan: Lan, engine_port: int, activate: Step) -> pulumi.Output[str]:
        head, gateway = self._head, lan.gateway
        port = gateway.port or engine_port + 1

        def describe(key: str, login: Login) -> spec.Gateway:
            names = list(dict.fromkeys([login.host.address, *gateway.names])) if gateway.tls else []
            with plainly():
                config = gateway_plan.config(
                    port=port,
                    engine_port=engine_port,
                    api_key=clean_secret("apiKey", key),
                    tls_names=names,
                )
            return spec.Gateway(self._prefix, gateway.image, port, gateway.tls, config)

        request = combine(describe, pulumi.Output.secret(lan.api_key), head.login)
        cleanup = Cleanup(
            f"{self._prefix}-gateway-cleanup",
            head,
            "gateway",
            self._prefix,
            parent=self,
            intent=stamp(request),
            waits_for=[activate],
        )
        step = Step(
            f"{self._prefix}-gateway",
            head,
            "gateway",
            request,
            parent=self,
            after=[cleanup.serial],
            job="gateway",
        )
        if gateway.tls:
            self.ca_certificate = step.result["certificate"]
        scheme = "https" if gateway.tls else "http"
        return combine(
            lambda login, _: _url(scheme, login.host.address, port), head.login, step.result
        )


def _url(scheme: str, address: str, port: int) -> str:
    return f"{scheme}://{Target(None, address, port)}/v1"


def _tunnel(login: Login, port: int) -> str:
    return shlex.join(
        ["ssh", "-N", "-L", f"{port}:127.0.0.1:{port}", *ssh_config.arguments(login.host.target)]
    )
