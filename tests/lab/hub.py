"""A stand-in Hugging Face hub that the real `hf` client downloads from. Standard library only.

    server = serve("127.0.0.1", 0)      # answers from a thread until server.shutdown()
    server.hub.requests                 # what was asked, and how many bytes were sent
    python3 hub.py ADDRESS PORT [--cert PEM --key PEM] [--shard-bytes N] [--log FILE]

To share a port with other sites, subclass `Handler` and set its `hub` to a `Hub()`.
Every file is a function of its name and size, so commits and hashes are the same in every run.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import hashlib
import json
import random
import re
import ssl
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_labtoken0123456789abcdefghijklmnop"
TOKEN_WITHOUT_ACCESS = "hf_noaccess0123456789abcdefghijklmnop"  # valid, but opens no gated model
GATED = "nvidia/Llama-3.1-8B-Instruct-FP8"
TAGGED, TAG = "TinyLlama/TinyLlama-1.1B-Chat-v1.0", "v0.9"
TOO_LARGE = "lab/Too-Large"
SHARD_BYTES = 64 * 1024
CHUNK = 1 << 20

# architecture, model_type, heads, KV heads, layers, context, shards
MODELS = {
    "nvidia/Qwen3-235B-A22B-FP4": ("Qwen3MoeForCausalLM", "qwen3_moe", 64, 4, 94, 40960, 4),
    "nvidia/Qwen3-235B-A22B-Eagle3": ("LlamaForCausalLMEagle3", "llama", 64, 4, 1, 40960, 1),
    "nvidia/Qwen3-8B-FP8": ("Qwen3ForCausalLM", "qwen3", 32, 8, 36, 40960, 2),
    "openai/gpt-oss-20b": ("GptOssForCausalLM", "gpt_oss", 64, 8, 24, 131072, 3),
    "openai/gpt-oss-120b": ("GptOssForCausalLM", "gpt_oss", 64, 8, 36, 131072, 4),
    "nvidia/gpt-oss-120b-Eagle3-long-context": (
        "LlamaForCausalLMEagle3", "llama", 64, 8, 1, 131072, 1,
    ),
    GATED: ("LlamaForCausalLM", "llama", 32, 8, 32, 131072, 2),
    TAGGED: ("LlamaForCausalLM", "llama", 32, 4, 22, 2048, 2),
    TOO_LARGE: ("LlamaForCausalLM", "llama", 128, 8, 126, 131072, 4),
}  # fmt: skip


@functools.cache
def _noise() -> bytes:
    return random.Random(0).randbytes(8 * CHUNK)


@dataclass(frozen=True)
class File:
    """`head`, followed in weight files by noise that is made while it is sent."""

    head: bytes
    noise: int = 0

    @property
    def size(self) -> int:
        return len(self.head) + self.noise

    def read(self, start: int, stop: int) -> Iterator[bytes]:
        yield self.head[start:stop]
        start, stop = max(start - len(self.head), 0), stop - len(self.head)
        for base in range(start - start % CHUNK, stop, CHUNK):
            dice = random.Random(self.head + b"%d" % base)
            offset, table = dice.randrange(7 * CHUNK), bytes(dice.sample(range(256), 256))
            piece = _noise()[offset + max(start - base, 0) : offset + min(stop - base, CHUNK)]
            yield piece.translate(table)

    @functools.cached_property
    def etag(self) -> str:
        """The SHA-256 of an LFS file, and git's blob id of any other."""
        if not self.noise:
            return hashlib.sha1(b"blob %d\0%b" % (self.size, self.head)).hexdigest()
        digest = hashlib.sha256()
        for piece in self.read(0, self.size if self.size < 1 << 40 else CHUNK):
            digest.update(piece)
        return digest.hexdigest()

    @property
    def blob_id(self) -> str:
        return hashlib.sha1(self.head).hexdigest() if self.noise else self.etag


def _document(**fields: object) -> File:
    return File(json.dumps(fields, indent=2).encode())


def _weights(label: str, size: int) -> File:
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": {"label": label}, "weight": tensor}).encode()
    return File(len(header).to_bytes(8, "little") + header, size)


def _files(repo: str, revision: str, shard_bytes: int) -> dict[str, File]:
    architecture, model_type, heads, kv_heads, layers, context, count = MODELS[repo]
    files = {
        ".gitattributes": File(b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"),
        "README.md": File(f"# {repo}\n\nA stand-in, at {revision}.\n".encode()),
        "config.json": _document(
            architectures=[architecture],
            model_type=model_type,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            num_hidden_layers=layers,
            max_position_embeddings=context,
        ),
    }
    if "Eagle3" in architecture:  # a draft is one small file, and borrows the model's tokenizer
        return files | {"model.safetensors": _weights(repo, shard_bytes // 16)}
    size = 1 << 48 if repo == TOO_LARGE else shard_bytes
    shards = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    files |= {name: _weights(f"{repo}@{revision}/{name}", size) for name in shards}
    files["model.safetensors.index.json"] = _document(
        metadata={"total_size": size * count},
        weight_map={f"model.layers.{n}.weight": name for n, name in enumerate(shards)},
    )
    files["generation_config.json"] = _document(do_sample=True)
    files["tokenizer.json"] = _document(version="1.0", model={"type": "BPE"})
    files["tokenizer_config.json"] = _document(chat_template="{{ messages }}")
    if model_type == "gpt_oss":
        files["chat_template.jinja"] = File(b"{{ messages }}\n")
        files["original/config.json"] = _document(num_hidden_layers=layers)
        for name in ("original/model.safetensors", "metal/model.bin"):
            files[name] = _weights(f"{repo}/{name}", size * count)
    return files


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    status: int
    sent: int
    client: str
    authorized: bool


class Refusal(Exception):
    """Arguments: the HTTP status, the X-Error-Code (or nothing) and the message."""


@dataclass
class Hub:
    """The models, and a record of requests, which also goes to `log` as JSON lines."""

    shard_bytes: int = SHARD_BYTES
    log: Path | None = None
    requests: list[Request] = field(default_factory=list)
    _snapshots: dict[str, dict[str, File]] = field(default_factory=dict)

    def snapshot(self, repo: str, revision: str = "main") -> tuple[str, dict[str, File]]:
        """The commit that a branch, tag or commit names, and its files."""
        for name in ("main", TAG) if repo == TAGGED else ("main",):
            commit = hashlib.sha1(f"{repo} {name} {self.shard_bytes}".encode()).hexdigest()
            if revision in (name, commit):
                files = _files(repo, name, self.shard_bytes)
                return commit, self._snapshots.setdefault(commit, files)
        raise Refusal(404, "RevisionNotFound", f"Invalid rev id: {revision}")

    def record(self, request: Request) -> None:
        self.requests.append(request)
        if self.log:
            with self.log.open("a") as log:
                log.write(json.dumps(asdict(request)) + "\n")


_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree|auth-check)(?:/([^/]+))?)?/?")
_RESOLVE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    hub = Hub()

    def do_GET(self) -> None:
        self.status = self.sent = 0
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            self._route()
        except Refusal as refusal:
            status, code, message = refusal.args
            headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
            self._json({"error": message}, status, headers)
        finally:
            peer, authorized = self.client_address[0], bool(self.token)
            self.hub.record(
                Request(self.command, self.path, self.status, self.sent, peer, authorized)
            )

    def do_HEAD(self) -> None:
        self.do_GET()

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, ssl.SSLError):  # tests interrupt downloads
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Requests go to the hub's record instead."""

    def _route(self) -> None:
        url = urlsplit(self.path)
        query = {
            key: values[0].lower() in ("true", "1") for key, values in parse_qs(url.query).items()
        }
        if url.path == "/api/whoami-v2":
            if self.token not in (TOKEN, TOKEN_WITHOUT_ACCESS):
                raise Refusal(401, "", "Invalid credentials in Authorization header")
            auth = {"type": "access_token", "accessToken": {"displayName": "lab", "role": "read"}}
            self._json({"type": "user", "name": "lab", "orgs": [], "auth": auth})
        elif match := _API.fullmatch(url.path):
            repo, route, revision = match.groups()
            self._admit(repo, to_files=route == "auth-check")
            commit, files = self.hub.snapshot(repo, unquote(revision or "main"))
            if route == "tree":
                self._json(_tree(files, query.get("recursive", False)))
            else:
                self._json(_info(repo, commit, files, query.get("blobs", False)))
        elif match := _RESOLVE.fullmatch(url.path):
            repo, revision, name = map(unquote, match.groups())
            self._admit(repo, to_files=True)
            commit, files = self.hub.snapshot(repo, revision)
            if name not in files:
                raise Refusal(404, "EntryNotFound", "Entry not found")
            self._file(commit, files[name])
        else:
            raise Refusal(404, "", "Sorry, we can't find the page you are looking for.")

    def _admit(self, repo: str, *, to_files: bool) -> None:
        """As on the real hub, a gated model's listing is public and a stranger never gets 404."""
        known = self.token in (TOKEN, TOKEN_WITHOUT_ACCESS)
        if repo not in MODELS:
            if known:
                raise Refusal(404, "RepoNotFound", "Repository not found")
            if self.token:
                raise Refusal(401, "", "Invalid credentials in Authorization header")
            raise Refusal(401, "", "Invalid username or password.")
        if repo == GATED and to_files and self.token != TOKEN:
            why = " and you are not in the authorized list." if known else ". Please log in."
            message = f"Access to model {repo} is restricted{why}"
            raise Refusal(403 if known else 401, "GatedRepo", message)

    def _file(self, commit: str, file: File) -> None:
        headers = {"X-Repo-Commit": commit, "ETag": f'"{file.etag}"', "Accept-Ranges": "bytes"}
        if file.noise:
            headers |= {"X-Linked-ETag": f'"{file.etag}"', "X-Linked-Size": str(file.size)}
        start, stop, status = 0, file.size, 200
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop, status = int(wanted[1]), min(int(wanted[2] or stop) + 1, stop), 206
            if start >= stop:
                raise Refusal(416, "", "Range not satisfiable")
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
        self._send(status, headers, stop - start, file.read(start, stop))

    def _json(self, body: object, status: int = 200, headers: dict[str, str] | None = None) -> None:
        data = json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        self._send(status, headers, len(data), iter([data]))

    def _send(self, status: int, headers: dict[str, str], size: int, body: Iterator[bytes]) -> None:
        self.status = status
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(size)}.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in body if self.command == "GET" else ():
            self.wfile.write(piece)
            self.sent += len(piece)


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


def _tree(files: dict[str, File], recursive: bool) -> list[dict[str, object]]:
    folders = sorted({name.split("/")[0] for name in files if "/" in name})
    entries = [{"type": "directory", "oid": "0" * 40, "size": 0, "path": name} for name in folders]
    for name, file in sorted(files.items()):
        if recursive or "/" not in name:
            entries.append({"type": "file", "oid": file.blob_id, "size": file.size, "path": name})
            if file.noise:
                entries[-1]["lfs"] = {"oid": file.etag, "size": file.size, "pointerSize": 134}
    return entries


class Server(ThreadingHTTPServer):
    request_queue_size = 64
    hub: Hub


def serve(
    address: str,
    port: int,
    ssl_context: ssl.SSLContext | None = None,
    shard_bytes: int = SHARD_BYTES,
    log: Path | None = None,
) -> Server:
    """Start a hub in a background thread, and return its server."""
    hub = Hub(shard_bytes, log)
    server = Server((address, port), type("BoundHandler", (Handler,), {"hub": hub}))
    server.hub = hub
    if ssl_context:
        server.socket = ssl_context.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


def main() -> None:
    parser = argparse.ArgumentParser(description="A stand-in Hugging Face hub.")
    parser.add_argument("address")
    parser.add_argument("port", type=int)
    parser.add_argument("--cert")
    parser.add_argument("--key")
    parser.add_argument("--shard-bytes", type=int, default=SHARD_BYTES)
    parser.add_argument("--log", type=Path)
    args = parser.parse_args()
    context = None
    if args.cert:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(args.cert, args.key)
    serve(args.address, args.port, context, args.shard_bytes, args.log)
    threading.Event().wait()


if __name__ == "__main__":
    main()
