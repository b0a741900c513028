"""The Hugging Face hub's API: what a model consists of, and why the hub refuses it."""

import collections
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from .. import protocol
from ..protocol import Manifest
from ..protocol.checkpoint import Checkpoint
from ..protocol.errors import Absent, Failure
from . import web

SET_TOKEN = "`pulumi config set --secret hfToken`"
BRIEFLY = 4  # seconds to retry 429 and 5xx, for a caller that can do without an answer
LAPSED = (401, 403, 410)  # what an expired token or signed link gets
STRIKES = 4  # such refusals of one file, by a server that has never sent any, are final


class Client:
    """Uses the token in `access`, else the one in `token_file`.

    The hub refuses a revoked token even for a public model, so the client then goes on without
    one and says so in `warnings`. It reads the file for each request, as a login may renew it.
    """

    def __init__(
        self,
        access: protocol.Hub,
        token_file: Path | None = None,
        patience: float = BRIEFLY,
        show: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._access, self._token_file = access, token_file
        self._patience, self._show = patience, show
        self._base = access.env.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        self._token_name = "the token `hfToken`" if access.token else f"the token in {token_file}"
        self._rejects: set[str] = set()
        self._links: dict[str, str] = {}  # each file's signed link to the CDN
        self._serving: set[tuple[str, str]] = set()  # the origins that have sent a file
        self._strikes = collections.Counter[str]()

    @property
    def _token(self) -> str:
        if self._access.token or not (self._token_file and self._token_file.is_file()):
            return self._access.token
        return self._token_file.read_text(errors="replace").strip()

    @property
    def _rejected(self) -> bool:
        token = self._token
        return token in self._rejects or not re.fullmatch(r"[!-~]*", token)  # as in a header

    @property
    def warnings(self) -> list[str]:
        said = f"The hub rejects {self._token_name}, so it was not used. Replace or remove it."
        return [said] if self._rejected else []

    def files(self, source: protocol.Source) -> Manifest:
        """Every file of the model, with its size. Fails unless the token may download them."""
        api = f"api/models/{source.model}"
        try:
            revision = quote(source.revision, safe="")
            info = json.loads(self._get(source, f"{api}/revision/{revision}?blobs=true")[0])
            if info.get("gated"):  # anyone may list a gated model
                self._get(source, f"{api}/auth-check")
            commit = info["sha"]
            sizes = {each["rfilename"]: each.get("size") for each in info.get("siblings") or ()}
            if not sizes or None in sizes.values():  # as with some mirrors
                sizes = self._tree(source, f"{api}/tree/{commit}")
            return Manifest(source.model, commit, sizes).checked()
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Absent(
                f"{self._base} does not answer as a model hub. Check HF_ENDPOINT and proxies."
            ) from None

    def checkpoint(self, listed: Manifest) -> Checkpoint:
        """Fetches the model's configs, and no weights."""
        return Checkpoint.read(listed.model, listed.files, partial(self.read, listed))

    def read(self, manifest: Manifest, name: str) -> str:
        """The text of a small file, which is empty if the model has no such file."""
        if name not in manifest.files:
            return ""
        source = protocol.Source(manifest.model, manifest.commit)
        return self._get(source, _resolve(manifest, name))[0].decode(errors="replace")

    def open(self, manifest: Manifest, name: str, **options: Any) -> web.Reply:
        """One request for a file. The options are those of `web.request`.

        It follows the file's last signed link, which costs nothing of the hub's rate limit, and
        asks for a new one when that is refused. A refusal that may pass is raised as Absent.
        """
        path = _resolve(manifest, name)
        if options.get("method") != "HEAD" and (link := self._links.get(path)):
            try:
                return web.request(link, self._access.env, **options)
            except web.Refused:
                self._links.pop(path, None)
        try:
            reply = self._request(path, **options)
        except web.Refused as error:
            self._strikes[path] += 1
            may_pass = error.origin in self._serving or self._strikes[path] < STRIKES
            kind = Absent if error.status in LAPSED and may_pass else Failure
            source = protocol.Source(manifest.model, manifest.commit)
            raise kind(self._explain(source, error)) from None
        self._serving.add(origin := web.origin_of(reply.url))
        if origin != web.origin_of(self._base):
            self._links[path] = reply.url
        return reply

    def _tree(self, source: protocol.Source, path: str) -> dict[str, int]:
        sizes: dict[str, int] = {}
        query = "recursive=true"
        while query:
            page, links = self._get(source, f"{path}?{query}")
            sizes |= {e["path"]: e["size"] for e in json.loads(page) if e["type"] == "file"}
            following = re.search(r'<([^>]*)>\s*;\s*rel="?next', links)
            query = urlsplit(following[1]).query if following else ""  # a mirror may name the hub
        return sizes

    def _get(self, source: protocol.Source, path: str) -> tuple[bytes, str]:
        """The body, and the Link header."""
        try:
            reply = web.retry(partial(self._request, path), self._patience, show=self._show)
        except web.Refused as error:
            raise Failure(self._explain(source, error)) from None
        return web.body(reply), reply.headers.get("Link", "")

    def _request(self, path: str, **options: Any) -> web.Reply:
        token = "" if self._rejected else self._token
        try:
            return web.request(f"{self._base}/{path}", self._access.env, token=token, **options)
        except web.Refused as error:
            by_hub = error.origin == web.origin_of(self._base)
            if not (by_hub and token and error.status == 401 and error.code != "RepoNotFound"):
                raise
            self._rejects.add(token)
            return self._request(path, **options)

    def _explain(self, source: protocol.Source, error: web.Refused) -> str:
        model = source.model
        if error.origin != web.origin_of(self._base):
            return f"{error} It refuses the hub's link to {model}. Check any proxy or firewall."
        if error.code == "RevisionNotFound" and re.fullmatch("[0-9a-f]{40}", source.revision):
            return (  # it may be one that an earlier `up` pinned, and that the user never typed
                f"{model} has no revision {source.revision!r}. Its history may have been "
                "rewritten. Set `revision` to a commit that the hub still lists."
            )
        if error.code == "RevisionNotFound":
            return f"{model} has no revision {source.revision!r}. Correct `revision`."
        if self._rejected and error.status == 401:
            return (
                f"The hub rejects {self._token_name}, and does not give out {model} without one. "
                f"Check the model's spelling, and give a valid token to {SET_TOKEN}."
            )
        if "fine-grained" in error.reason:
            return (
                f"{model} is gated, and {self._token_name} is fine-grained and may not read gated "
                "models. Give it read access to public gated repositories at "
                "https://huggingface.co/settings/tokens."
            )
        if error.code == "GatedRepo":
            why = "the token does not open it" if self._token else "there is no token"
            return (
                f"{model} is gated and {why}. Accept its terms at https://huggingface.co/{model}, "
                f"then give that account's token to {SET_TOKEN}."
            )
        if error.status in (401, 404) and error.code != "EntryNotFound":
            return (
                f"The hub has no model {model}. Check its spelling or, if it is private, run "
                f"{SET_TOKEN}."
            )
        return f"{model} cannot be downloaded: {error} Check the token, and any proxy or mirror."


def _resolve(manifest: Manifest, name: str) -> str:
    return f"{manifest.model}/resolve/{manifest.commit}/{quote(name)}"
