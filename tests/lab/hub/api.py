"""The hub's own routes: listings, access rules, and `resolve`, which redirects to a file."""

import json
import re
import ssl
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from .handler import Handler
from .models import EXTRA, GATED, MODELS, SHARD_BYTES, File
from .state import Hub, Refusal, Trouble
from .storage import XET_TOKEN, Storage

TOKEN = "hf_labtoken0123456789abcdefghijklmnop"
TOKEN_WITHOUT_ACCESS = "hf_noaccess0123456789abcdefghijklmnop"  # its account accepted no terms
FINE_GRAINED_TOKEN = "hf_finegrained0123456789abcdefghijklm"  # may not read gated repositories
PAGE = 4  # entries in a page of the tree; the real hub has 1000

_API = re.compile(
    r"/api/models/([^/]+/[^/]+)(?:/(revision|tree|auth-check|xet-read-token)(?:/([^/]+))?)?/?"
)
_RESOLVE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_CACHED = re.compile(r"/api/resolve-cache/models/([^/]+/[^/]+)/([^/]+)/(.+)")


class Api(Handler):
    storage_port: int

    def do_POST(self) -> None:
        if self.path != "/lab/trouble":
            return self.send_error(404)
        fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.hub.troubles.append(Trouble(**fields))
        return self.send(204, {})

    def route(self) -> None:
        url = urlsplit(self.path)
        path = url.path.removeprefix("/mirror")
        self.mirror, self.query = path != url.path, dict(parse_qsl(url.query.lower()))
        if time.monotonic() < self.hub.limited_until:
            raise Refusal(429, "", "Too Many Requests")
        self.token = self.hub.tokens.get(self.token, self.token)
        known = self.token in (TOKEN, TOKEN_WITHOUT_ACCESS, FINE_GRAINED_TOKEN)
        if not known and (self.token or path == "/api/whoami-v2"):  # even for a public model
            raise Refusal(401, "", "Invalid credentials in Authorization header")
        if path == "/api/whoami-v2":
            auth = {"type": "access_token", "accessToken": {"displayName": "lab", "role": "read"}}
            self.send_json({"type": "user", "name": "lab", "orgs": [], "auth": auth})
        elif match := _API.fullmatch(path):
            self._describe(match[1], match[2], unquote(match[3] or "main"))
        elif match := _CACHED.fullmatch(path) or _RESOLVE.fullmatch(path):
            self._resolve(*map(unquote, match.groups()), redirect=match.re is _RESOLVE)
        else:
            raise Refusal(404, "", "Sorry, we can't find the page you are looking for.")

    def _admit(self, repo: str, *, to_files: bool) -> None:
        """As on the real hub, a gated model's listing is public and a stranger never gets 404."""
        if repo not in MODELS and repo not in EXTRA:
            if self.token:
                raise Refusal(404, "RepoNotFound", "Repository not found")
            raise Refusal(401, "", "Invalid username or password.")
        if repo != GATED or not to_files or self.token == TOKEN:
            return
        if self.token == FINE_GRAINED_TOKEN:
            message = (
                "Please enable access to public gated repositories in your fine-grained token "
                "settings to view this repository."
            )
            raise Refusal(403, "", message)
        why = " and you are not in the authorized list." if self.token else ". Please log in."
        message = f"Access to model {repo} is restricted{why}"
        raise Refusal(403 if self.token else 401, "GatedRepo", message)

    def _flag(self, name: str) -> bool:
        return self.query.get(name) in ("true", "1")

    def _describe(self, repo: str, route: str | None, revision: str) -> None:
        self._admit(repo, to_files=route in ("auth-check", "xet-read-token"))
        commit, files = self.hub.snapshot(repo, revision)
        if route == "tree":
            self._page(_tree(files, recursive=self._flag("recursive")))
        elif route == "xet-read-token":
            url, expires = self.origin(self.storage_port), int(time.time()) + 3600
            headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": XET_TOKEN}
            body = {"casUrl": url, "accessToken": XET_TOKEN, "exp": expires}
            self.send_json(body, 200, headers | {"X-Xet-Token-Expiration": str(expires)})
        else:
            self.send_json(_info(repo, commit, files, self._flag("blobs") and not self.mirror))

    def _page(self, entries: list[dict[str, object]]) -> None:
        start, headers = int(self.query.get("cursor", 0)), {}
        if start + PAGE < len(entries):
            url = self.origin(self.server.server_port) + urlsplit(self.path).path
            query = urlencode(self.query | {"cursor": start + PAGE})
            headers["Link"] = f'<{url}?{query}>; rel="next"'
        self.send_json(entries[start : start + PAGE], 200, headers)

    def _resolve(self, repo: str, revision: str, name: str, *, redirect: bool) -> None:
        self._admit(repo, to_files=True)
        commit, files = self.hub.snapshot(repo, revision)
        if name not in files:
            raise Refusal(404, "EntryNotFound", "Entry not found")
        file = files[name]
        headers, etag = {"X-Repo-Commit": commit}, f'"{file.etag}"'
        if self.mirror or not redirect:
            self.send_file(file, headers | {"ETag": etag})
        elif file.noise:
            auth = f"{self.origin(self.server.server_port)}/api/models/{repo}/xet-read-token"
            headers |= {
                "Location": f"{self.origin(self.storage_port)}/xet-bridge/{file.xet_hash}"
                f"?signature={self.hub.signature}",
                "Link": f'<{auth}/{commit}>; rel="xet-auth"',
                "X-Linked-ETag": etag,
                "X-Linked-Size": str(file.size),
                "X-Xet-Hash": file.xet_hash,
            }
            self.send(302, headers)
        else:
            location = f"/api/resolve-cache/models/{repo}/{commit}/{quote(name, safe='')}"
            self.send(307, headers | {"Location": location, "X-Linked-ETag": etag})


def _info(repo: str, commit: str, files: dict[str, File], blobs: bool) -> dict[str, object]:
    siblings = []
    for name, file in sorted(files.items()):
        sibling: dict[str, object] = {"rfilename": name}
        if blobs:
            sibling |= {"blobId": file.blob_id, "size": file.size}
        if blobs and file.noise:
            sibling["lfs"] = {"sha256": file.etag, "size": file.size, "pointerSize": 134}
        siblings.append(sibling)
    gated = "manual" if repo == GATED else False
    return {"id": repo, "sha": commit, "private": False, "gated": gated, "siblings": siblings}


def _tree(files: dict[str, File], *, recursive: bool) -> list[dict[str, object]]:
    folders = sorted({name.split("/")[0] for name in files if "/" in name})
    entries = [{"type": "directory", "oid": "0" * 40, "size": 0, "path": name} for name in folders]
    for name, file in sorted(files.items()):
        if recursive or "/" not in name:
            entries.append({"type": "file", "oid": file.blob_id, "size": file.size, "path": name})
            if file.noise:
                lfs = {"oid": file.etag, "size": file.size, "pointerSize": 134}
                entries[-1] |= {"lfs": lfs, "xetHash": file.xet_hash}
    return entries


class Server(ThreadingHTTPServer):
    request_queue_size = 64
    hub: Hub
    storage: "Server | None" = None

    def server_close(self) -> None:
        super().server_close()
        if self.storage:
            self.storage.shutdown()
            self.storage.server_close()


def serve(
    address: str,
    port: int,
    ssl_context: ssl.SSLContext | None = None,
    shard_bytes: int = SHARD_BYTES,
    log: Path | None = None,
) -> Server:
    """Starts a hub, and its storage on a free port, in background threads."""
    hub = Hub(shard_bytes, log)

    def start(handler: type[Handler], port: int, **more: object) -> Server:
        bound = {"hub": hub, "scheme": "https" if ssl_context else "http", **more}
        server = Server((address, port), type(handler.__name__, (handler,), bound))
        server.hub = hub
        if ssl_context:
            server.socket = ssl_context.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    storage = start(Storage, 0)
    server = start(Api, port, storage_port=storage.server_port)
    server.storage = storage
    return server
