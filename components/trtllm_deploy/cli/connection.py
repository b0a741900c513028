"""The way to a model: the server at --url, or the stack's endpoint, as its clients reach it."""

import contextlib
import os
import socket
import ssl
from argparse import Namespace
from collections.abc import Iterator

import httpx

from ..inference import openai_api
from ..node.protocol.errors import Failure
from . import output
from .deployment import Deployment

LOOPBACK = ("127.0.0.1", "::1", "localhost")
_CONNECT_SECONDS = 3


@contextlib.contextmanager
def connect(
    args: Namespace, deployment: Deployment | None = None
) -> Iterator[tuple[httpx.Client, str]]:
    """A client, and the model to ask it for."""
    if args.url:
        with at_url(args) as client:
            listed = [args.model] if args.model else openai_api.models(client)
            if not listed:
                raise Failure(f"{args.url} lists no model. Name one with --model.")
            yield client, listed[0]
        return
    with to_stack(deployment or Deployment.read(args.stack), args.model) as connected:
        yield connected


@contextlib.contextmanager
def to_stack(deployment: Deployment, name: str | None) -> Iterator[tuple[httpx.Client, str]]:
    model = deployment.running(name).name
    with endpoint(deployment, tunnelled=needs_tunnel(deployment)) as url:
        key = key_for(deployment, url, [model])
        with openai_api.connect(url, key, deployment.ca_certificate) as client:
            yield client, model


def is_loopback(deployment: Deployment) -> bool:
    return httpx.URL(deployment.endpoint).host in LOOPBACK


def is_private(deployment: Deployment) -> bool:
    """Whether only SSH leads to the endpoint. Past a jump, its address may be another machine's."""
    return is_loopback(deployment) or bool(deployment.hosts[0].get("jumps"))


def needs_tunnel(deployment: Deployment) -> bool:
    if is_private(deployment):
        return True
    try:
        address = (httpx.URL(deployment.endpoint).host, deployment.port)
        socket.create_connection(address, _CONNECT_SECONDS).close()
    except OSError as error:
        output.note(f"Going through SSH, as {deployment.endpoint} cannot be reached: {error}.")
        return True
    return False


@contextlib.contextmanager
def endpoint(deployment: Deployment, *, tunnelled: bool) -> Iterator[str]:
    """The URL at which this machine reaches the endpoint."""
    if not tunnelled:
        yield deployment.endpoint
        return
    with (
        deployment.session(deployment.first_host) as session,
        session.tunnel(deployment.port) as port,
    ):
        yield local_url(deployment, port)


def local_url(deployment: Deployment, port: int) -> str:
    return str(httpx.URL(deployment.endpoint).copy_with(host="127.0.0.1", port=port))


def key_for(deployment: Deployment, url: str, models: list[str]) -> str:
    """TRTLLM_API_KEY, or else the first of the stack's keys that may use these models.

    The gateway is asked, since a key in the config may have expired, or not be deployed yet.
    """
    keys = list(deployment.keys.values()) if deployment.has_gateway else []
    if (own := key_from_environment()) or len(keys) < 2:
        return own or "".join(keys)
    for key in keys:
        with (
            contextlib.suppress(Failure),
            openai_api.connect(url, key, deployment.ca_certificate) as client,
        ):
            if set(models) <= set(openai_api.models(client)):
                return key
    return keys[0]  # The first request will get the reason.


def sampling(args: Namespace) -> openai_api.Json:
    given = {"max_tokens": args.max_tokens, "temperature": args.temperature}
    return {name: value for name, value in given.items() if value is not None}


def key_from_environment() -> str:
    key = os.environ.get("TRTLLM_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise Failure("TRTLLM_API_KEY has a character that no key has. Set it to the key alone.")
    return key


def certificate(args: Namespace) -> str | None:
    return str(args.ca_certificate.read_text("ascii", "ignore")) if args.ca_certificate else None


def at_url(args: Namespace) -> httpx.Client:
    key = key_from_environment()
    try:
        if httpx.URL(args.url).scheme in ("http", "https"):
            return openai_api.connect(args.url, key, certificate(args))
    except httpx.InvalidURL:
        pass
    except ssl.SSLError:
        raise Failure(f"{args.ca_certificate} holds no certificate in PEM form.") from None
    raise Failure(f"{args.url} is not a URL. Write it as http://HOST:PORT/v1.")
