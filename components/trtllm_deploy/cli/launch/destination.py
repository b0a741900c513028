"""Finds the model for a coding agent, checks that it can do the work, and opens the way to it."""

import contextlib
import os
import socket
import threading
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...inference import openai_api
from ...node.protocol.errors import Failure
from .. import connection, project
from ..deployment import Deployment, Replica
from .clients import CLIENTS, Client, Target

_RETRY_SECONDS = 2


@dataclass(frozen=True)
class Access:
    target: Target
    key: str
    certificate: str | None
    needs_tunnel: bool = False


def described(args: Namespace) -> Access:
    """What another machine would use. It contacts none of the stack's hosts."""
    return _at_url(args) if args.url else _of(_read(args), args)


@contextlib.contextmanager
def opened(args: Namespace) -> Iterator[Access]:
    """What this machine uses, once the endpoint has accepted the key for the model."""
    if args.url:
        yield _at_url(args)
        return
    deployment = _read(args)
    access = _of(deployment, args)
    tunnelled = connection.needs_tunnel(deployment)
    with _tunnel(deployment) if tunnelled else contextlib.nullcontext(access.target.url) as url:
        key = connection.key_for(deployment, url, [access.target.model])
        with openai_api.connect(url, key, access.certificate) as client:
            _card(openai_api.cards(client), access.target.model)
        yield replace(access, target=replace(access.target, url=url), key=key)


def _read(args: Namespace) -> Deployment:
    """An agent starts in the folder of the code that it works on, which is seldom the project's."""
    here, folder = Path.cwd(), args.project
    if not folder and not Path("Pulumi.yaml").exists():
        folder = os.environ.get(project.VARIABLE)
    if folder and not Path(folder, "Pulumi.yaml").exists():
        raise Failure(f"{folder} has no Pulumi.yaml. Give --project the Pulumi project's folder.")
    os.chdir(folder or here)
    try:
        project.folder()
    except Failure:
        raise Failure("Give --project the Pulumi project's folder, or give --url.") from None
    else:
        return Deployment.read(args.stack)
    finally:
        os.chdir(here)


def _of(deployment: Deployment, args: Namespace) -> Access:
    """With no model named, it takes the first that will do, and else explains the default one."""
    chosen, client = deployment.select(args.model), CLIENTS[args.client]
    replica = min(chosen, key=lambda each: bool(_shortcomings(each, client)))
    problems = _shortcomings(replica, client)
    if not deployment.agents:
        problems.append(
            "The gateway does not serve the agents' APIs. Turn them on with "
            "`pulumi config set --path gateway.agents true`, and run `pulumi up`."
        )
    if problems:
        raise Failure("\n".join(problems))
    return Access(
        Target(deployment.endpoint, replica.name, replica.capabilities.prompt_length),
        next(iter(deployment.keys.values()), ""),
        deployment.ca_certificate,
        connection.is_loopback(deployment),
    )


def _shortcomings(replica: Replica, client: Client) -> list[str]:
    name, able, problems = replica.name, replica.capabilities, []
    if able.task != "generate":
        return [f"{name} only makes embeddings. Name another with --model."]
    if not replica.running:
        problems.append(replica.paused)
    if not able.tools:
        problems.append(
            f"{name} has no tool parser, so an agent could not read or edit a file. Set its "
            "`serve.toolParser` to that of the model's family, and run `pulumi up`."
        )
    if able.prompt_length < client.least_context:
        remedy = f"Set its `contextLength` to {client.least_context} or more, and run `pulumi up`."
        if able.prompt_length and not able.limited_by:
            remedy = "That is all that the model allows: choose one from `trtllm-deploy recipes`."
        problems.append(f"{_too_short(name, able.prompt_length, client)} {remedy}")
    return problems


def _too_short(name: str, tokens: int, client: Client) -> str:
    found = f"prompts of {tokens:,} tokens" if tokens else "prompts of an unknown length"
    return f"{name} takes {found}, and {client.title} needs at least {client.least_context:,}."


def _at_url(args: Namespace) -> Access:
    """For someone who has a URL and a key, but not the stack."""
    with connection.at_url(args) as client:
        cards = openai_api.cards(client)
    card = _card(cards, args.model or max(cards, key=lambda id: _context(cards[id]), default=""))
    if (context := _context(card)) < CLIENTS[args.client].least_context:
        remedy = "Its `contextLength` in the stack file sets that."
        raise Failure(f"{_too_short(card['id'], context, CLIENTS[args.client])} {remedy}")
    url = f"{args.url.rstrip('/').removesuffix('/v1')}/v1"
    key, certificate = connection.key_from_environment(), connection.certificate(args)
    return Access(Target(url, card["id"], context), key, certificate)


def _card(cards: dict[str, openai_api.Json], model: str) -> openai_api.Json:
    if model not in cards:
        raise Failure(
            f"With this key, the endpoint lists {', '.join(cards) or 'no model'}. Name one of "
            f"those with --model, or set TRTLLM_API_KEY to a key that may use {model or 'one'}."
        )
    return cards[model]


def _context(card: openai_api.Json) -> int:
    return int(card.get("max_model_len") or 0)


@contextlib.contextmanager
def _tunnel(deployment: Deployment) -> Iterator[str]:
    """A tunnel that comes back on the same port, as after the laptop has slept."""
    closed = threading.Event()
    with contextlib.ExitStack() as current:

        def open_at(port: int) -> int:
            session = current.enter_context(deployment.session(deployment.first_host))
            return current.enter_context(session.tunnel(deployment.port, port))

        def keep_open() -> None:
            while not closed.wait(_RETRY_SECONDS):
                if _is_free(port):
                    current.close()
                    with contextlib.suppress(Failure):
                        open_at(port)

        port, keeper = open_at(0), threading.Thread(target=keep_open)
        keeper.start()
        try:
            yield connection.local_url(deployment, port)
        finally:
            closed.set()
            keeper.join()


def _is_free(port: int) -> bool:
    """Binds and does not connect, so that the gateway sees nothing of the check."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True
