"""selftest's checks of the endpoint itself: that it answers, and closed routes do not."""

import contextlib
from collections.abc import Iterator, Sequence

import httpx

from ...inference import model_checks, openai_api
from ...inference.model_checks import Outcome
from ...node.protocol.errors import Failure
from ...settings import Target
from .. import connection
from ..connection import LOOPBACK
from ..deployment import Deployment

UNREACHABLE = (
    "If `trtllm-deploy status` finds the model generating, open the endpoint's port in any "
    "firewall on the way, or run `pulumi up --refresh` to repair the gateway."
)
# Each is asked for with GET, to which an open control route answers 405 and does nothing.
CLOSED = (
    "/update_weights",
    "/release_memory",
    "/resume_memory",
    "/kv_cache_events",
    "/steady_clock_offset",
    "/server_info",
    "/version",
    "/prometheus/metrics",
    "/docs",
)


@contextlib.contextmanager
def connect(deployment: Deployment, models: list[str]) -> Iterator[httpx.Client]:
    """A client of the `endpoint` output. One that clients cannot reach gets no tunnel."""
    with connection.endpoint(deployment, tunnelled=connection.is_private(deployment)) as url:
        key = connection.key_for(deployment, url, models)
        with openai_api.connect(url, key, deployment.ca_certificate) as client:
            yield client


def lists(client: httpx.Client, models: Sequence[str]) -> Outcome:
    listed = openai_api.models(client)
    if missing := [name for name in models if name not in listed]:
        return Outcome(
            "fail",
            f"/v1/models does not list {', '.join(missing)}.",
            "Set TRTLLM_API_KEY to a key that may use it, or run `pulumi up --refresh`.",
        )
    return Outcome("pass", f"/v1/models lists {', '.join(listed)}.")


def closed_routes(deployment: Deployment, client: httpx.Client) -> Outcome:
    public = not connection.is_loopback(deployment)
    has_gateway = deployment.has_gateway
    if public and not has_gateway:
        remedy = "To require a key and close the control routes, set `expose: lan`."
        return Outcome("skip", "With `expose: open`, every route is open to anyone.", remedy)
    found, needs_key = list(_open_engines(deployment)), public and "authorization" in client.headers
    try:
        found += _open_routes(client, needs_key) if has_gateway else ()
    except httpx.HTTPError as error:
        return model_checks.failed(Failure(f"The gateway did not answer: {error!r}"), UNREACHABLE)
    if found:
        remedy = "Set `expose: lan`, run `pulumi up --refresh`, and stop any proxy of your own."
        return Outcome("fail", " ".join(found), remedy)
    refused = "the control routes and a wrong key" if needs_key else "the control routes"
    gateway = f"The gateway refuses {refused}. " if has_gateway else ""
    return Outcome("pass", f"{gateway}No engine's port is open to this machine.")


def _open_routes(client: httpx.Client, needs_key: bool) -> Iterator[str]:
    def status(path: str, **headers: str) -> int:
        url = client.base_url.copy_with(path=path)
        return client.get(url, headers=headers, timeout=10).status_code

    if passed := [path for path in CLOSED if status(path) not in (401, 403, 404)]:
        yield f"The gateway passes on {', '.join(passed)}."
    if needs_key and status("/v1/models", authorization="Bearer not-the-key") != 401:
        yield "The gateway accepts a wrong key."


def _open_engines(deployment: Deployment) -> Iterator[str]:
    """Behind a jump host, a host's address may lead to another machine, so it is not tried."""
    direct = {
        each["name"]: each["host"]["address"] for each in deployment.hosts if not each.get("jumps")
    }
    for replica in deployment.replicas:
        if (address := direct.get(replica.hosts[0], "localhost")) in LOOPBACK:
            continue
        url = f"http://{Target(None, address, replica.port)}/version"
        with contextlib.suppress(httpx.HTTPError):
            if httpx.get(url, timeout=3, trust_env=False).is_success:
                yield f"The engine answers at {url} with no key."
