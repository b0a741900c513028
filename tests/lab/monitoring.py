"""Prometheus's own tools, and a receiver for alerts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from . import debian
from .host import Host
from .images import MONITORING
from .system import Result, run, wait_until


def command(program: str, *packages: str) -> list[str]:
    """Runs Debian 13's build of a program on this machine, with that release's libraries."""
    root = debian.unpacked(*(packages or MONITORING), "busybox")
    (loader,) = root.glob("usr/lib/*-gnu/ld-linux*")
    return [str(loader), "--library-path", str(loader.parent), f"{root}/usr/bin/{program}"]


def alertmanager() -> list[str]:
    """Debian's build reads its templates from /usr/share, so it gets a mount namespace."""
    share = debian.unpacked(*MONITORING, "busybox") / "usr/share"
    script = ["sh", "-c", 'mount --bind "$0" /usr/share && exec "$@"', str(share)]
    return ["unshare", "--mount", *script, *command("prometheus-alertmanager")]


def promtool(*arguments: str | Path, stdin: str = "") -> Result:
    return run(*command("promtool"), *arguments, stdin=stdin)


def query(host: Host, expression: str) -> list[dict[str, Any]]:
    """Asks the Prometheus on a host."""
    curl = 'curl -s http://127.0.0.1:9090/api/v1/query --data-urlencode "query=$1"'
    reply = json.loads(host.ssh(curl, expression).stdout)
    assert reply["status"] == "success", reply
    return list(reply["data"]["result"])


class Webhook(ThreadingHTTPServer):
    """Keeps what is posted to it. It listens in the network namespace that it is made in."""

    daemon_threads = True

    def __init__(self, address: str) -> None:
        super().__init__((address, 0), _Handler)
        self.url = f"http://{address}:{self.server_address[1]}/hook-canary"
        self.messages: list[dict[str, Any]] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def alerts(self, name: str, status: str) -> list[dict[str, Any]]:
        sent = [alert for message in self.messages for alert in message["alerts"]]
        return [a for a in sent if (a["labels"]["alertname"], a["status"]) == (name, status)]

    def wait_for(self, name: str, status: str = "firing") -> dict[str, Any]:
        wait_until(lambda: self.alerts(name, status), f"the alert {name} to be {status}", 120)
        return self.alerts(name, status)[0]


class _Handler(BaseHTTPRequestHandler):
    server: Webhook

    def do_POST(self) -> None:
        self.server.messages.append(
            json.loads(self.rfile.read(int(self.headers["content-length"])))
        )
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"ok")

    def log_message(self, *_: object) -> None:
        pass
