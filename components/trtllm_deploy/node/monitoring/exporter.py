"""The exporter's unit. It serves every scrape target from one port of the host's loopback.

/metrics          this host's samples
/engines/SLOT     an engine's own metrics
/gateway          HAProxy's own metrics
/hosts/NAME/...   on the first host: those paths of another host, over the link
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .. import protocol
from ..host import local_http, system
from ..protocol import Sample, Slot
from ..protocol.errors import Failure
from ..serving import gateway
from ..serving.links import reports
from . import APPLIED, devices, iterations, replicas
from .sampler import Sampler

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def exposition(samples: Iterable[Sample]) -> bytes:
    """Prometheus's text format."""
    lines = []
    for name, family in itertools.groupby(sorted(samples, key=lambda s: s.name), lambda s: s.name):
        full, kind = (
            protocol.METRIC_PREFIX + name,
            "counter" if name.endswith("_total") else "gauge",
        )
        lines += [f"# HELP {full} {protocol.METRICS[name]}", f"# TYPE {full} {kind}"]
        for sample in family:
            labels = (f'{key}="{text.translate(_ESCAPES)}"' for key, text in sample.labels.items())
            lines.append(f"{full}{{{','.join(labels)}}} {float(sample.value)}")
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def _link_problems(hosts: list[str]) -> Iterator[Sample]:
    for heard in map(reports.heard, hosts):
        if heard.problem:
            yield Sample("peer_diagnosis", 1, {"peer": heard.host, "diagnosis": heard.problem})


def serve(port: int, answer: Callable[[str], bytes]) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            try:
                status, body = 200, answer(self.path)
            except Failure as error:
                status, body = 502, str(error).encode()
            except KeyError:
                status, body = 404, b"Try /metrics."
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_: object, **__: object) -> None:
            """Scrapes would fill the journal."""

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def _engine_metrics(slot: Slot) -> bytes:
    return iterations.own_metrics(replicas.release(slot).server.port)


def export_metrics() -> None:
    """The unit's main process."""
    if not (request := system.load(protocol.Monitor, APPLIED)):
        raise Failure(f"{APPLIED} is missing. Run `pulumi up --refresh`.")
    wanted = request.measure
    sampler = Sampler(wanted, host_seconds=5)
    sampler.add("disks", devices.disks, 5)
    if wanted.fabric:
        sampler.add("fabric", partial(devices.fabric, wanted.fabric), 5)
    if wanted.rental:
        sampler.add("rental", partial(devices.rental, wanted.rental), 5)
    sampler.add("links", partial(_link_problems, request.peers), 1)
    peers = {protocol.peer_path(n): protocol.link_socket(n, request.port) for n in request.peers}
    routes: dict[str, Callable[[], bytes]] = {
        "/metrics": lambda: exposition(sampler.samples()),
        "/gateway": partial(local_http.get, gateway.FOLDER / "metrics.sock", "/metrics"),
        **{protocol.engine_path(s): partial(_engine_metrics, Slot(s)) for s in wanted.models},
    }

    def answer(path: str) -> bytes:
        prefix = "/".join(path.split("/")[:3])
        if prefix in peers:
            return local_http.get(peers[prefix], path.removeprefix(prefix))
        return routes[path]()

    serve(request.port, answer).serve_forever()
