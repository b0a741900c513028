"""HTTP for downloads: proxies, redirects that do not leak the token, and retries."""

import contextlib
import functools
import http.client
import itertools
import re
import ssl
import string
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from email.message import Message
from typing import TypeVar
from urllib.parse import quote, urljoin, urlsplit

from ..protocol.errors import Absent, Failure

T = TypeVar("T")
Reply = http.client.HTTPResponse

PATIENCE = 600  # seconds of retries with no data. The hub's rate limits last up to 300
MAX_REDIRECTS = 10


class Busy(Absent):
    """The server answered 408, 429 or 5xx. `seconds` is the wait that it asks for, or 0."""

    def __init__(self, host: str, status: int, headers: Message) -> None:
        # The hub sends RateLimit with every answer. It asks for a wait only when r=0.
        asked = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", "")) or re.fullmatch(
            r"(\d+)", headers.get("Retry-After", "").strip()
        )
        self.seconds = int(asked[1]) + 1 if asked else 0  # the header is rounded down
        when = f"in {self.seconds} s" if asked else "later"
        limit = " The secret `hfToken` raises the hub's rate limit." if status == 429 else ""
        super().__init__(f"{host} answered {status}. Try again {when}.{limit}")


class Refused(Failure):
    """The server answered with an error that a retry will not change."""

    def __init__(self, url: str, status: int, headers: Message) -> None:
        self.origin, host = origin_of(url), urlsplit(url).hostname
        self.status, self.code = status, headers.get("X-Error-Code", "")
        self.reason = headers.get("X-Error-Message", "")[:300]
        super().__init__(f"{host} answered {status}. {self.reason}".strip())


def origin_of(url: str) -> tuple[str, str]:
    return urlsplit(url)[:2]


@contextlib.contextmanager
def network_errors(url: str) -> Iterator[None]:
    """Turns a failed connection or read into Absent."""
    try:
        yield
    except (OSError, http.client.HTTPException) as error:
        host, reason = urlsplit(url).hostname, getattr(error, "reason", error)
        if isinstance(reason, ssl.SSLCertVerificationError):
            raise Failure(
                f"This host does not trust the certificate of {host} ({reason.verify_message}). "
                "Check its clock, and install your proxy's or mirror's CA certificate on it."
            ) from None
        raise Absent(
            f"{host} cannot be reached ({reason}). "
            "Check this host's internet access, or set HTTPS_PROXY or HF_ENDPOINT under `env`."
        ) from None


def request(
    url: str,
    env: Mapping[str, str],
    *,
    method: str = "GET",
    token: str = "",
    byte_range: str = "",
    seconds: float = 8,
) -> Reply:
    """Sends a request and follows redirects. Only the first URL's origin is sent the token.

    HEAD stops at the redirect that describes a file, because the CDN's headers do not.
    `seconds` limits each silence, and not the whole reply.
    """
    origin = origin_of(url)
    for _ in range(MAX_REDIRECTS):
        headers = {"User-Agent": "trtllm-deploy"} | ({"Range": byte_range} if byte_range else {})
        if token and origin_of(url) == origin:
            headers["Authorization"] = f"Bearer {token}"
        with network_errors(url):
            asked = urllib.request.Request(url, headers=headers, method=method)
            reply: Reply = _opener(url, env).open(asked, timeout=seconds)
        if reply.status < 300:
            return reply
        reply.close()
        if reply.status in (408, 429) or reply.status >= 500:
            raise Busy(str(urlsplit(url).hostname), reply.status, reply.headers)
        if reply.status >= 400 or "Location" not in reply.headers:
            raise Refused(url, reply.status, reply.headers)
        # As urllib's own redirects do, in case a file's name comes back unescaped.
        url = urljoin(url, quote(reply.headers["Location"], string.punctuation, "latin-1"))
        if method == "HEAD" and ("X-Linked-ETag" in reply.headers or origin_of(url) != origin):
            return reply
    raise Failure(f"{origin[1]} redirects in a loop. Check HF_ENDPOINT and proxies under `env`.")


def body(reply: Reply) -> bytes:
    with reply, network_errors(reply.url):
        return reply.read()


def retry(
    action: Callable[[], T],
    patience: float,
    on: type[Absent] = Busy,
    last_data: Callable[[], float] = lambda: 0,
    show: Callable[[str], None] = lambda _: None,
) -> T:
    """Repeats the action, waiting as the server asks, or else 1, 2, 4... and at most 30 s.

    It gives up `patience` seconds after the first try, or after `last_data()` if that is later.
    """
    started, pauses = time.monotonic(), itertools.chain((1, 2, 4, 8, 16), itertools.repeat(30))
    while True:
        try:
            return action()
        except on as error:
            pause = getattr(error, "seconds", 0) or next(pauses)
            if time.monotonic() + pause > max(started, last_data()) + patience:
                raise
            show(f"{str(error).partition('. ')[0]}. Trying again in {pause} s")
            time.sleep(pause)


def _opener(url: str, env: Mapping[str, str]) -> urllib.request.OpenerDirector:
    """An opener for HTTP and HTTPS only, which leaves errors and redirects to its caller."""
    env = {key.lower(): value for key, value in env.items()}
    proxies = {each: env[f"{each}_proxy"] for each in ("http", "https") if env.get(f"{each}_proxy")}
    exempt = (each.strip(" .") for each in env.get("no_proxy", "").split(","))
    if any(each == "*" or f".{urlsplit(url).hostname}".endswith(f".{each}") for each in exempt):
        proxies = {}
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler(proxies))
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=_tls()))
    opener.add_handler(urllib.request.UnknownHandler())
    return opener


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()  # it reads every CA certificate, so once is enough
