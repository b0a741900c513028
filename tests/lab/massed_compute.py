"""A stand-in for Massed Compute's API, with each reply shape on which its clients disagree.

with massed_compute.serve(Cloud(on_launch=boot, on_terminate=stop)) as cloud:
    env["MASSED_COMPUTE_API_BASE_URL"] = cloud.url
"""

import contextlib
import http.server
import json
import re
import socketserver
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, Literal

TOKEN = "full-access-token-0123456789"
READ_ONLY_TOKEN = "read-only-token-0123456789"
PASSWORD = "canary-vm-login-4f7a"
PRICES = {"gpu_1x_h100": 273, "gpu_2x_h100": 546}
REGION = "us-central-3"

Reply = tuple[int, Any]
# A status is given in place of doing the work. The others come after doing it: "lost" hangs up,
# "late-502" is a gateway's error, and "garbled" is a reply that is cut short.
Fault = int | Literal["lost", "late-502", "garbled"]


@dataclass
class Vm:
    name: str
    product: str = "gpu_1x_h100"
    public_keys: list[str] = field(default_factory=list)
    address: str = "127.0.0.1"
    status: str = "rented"
    uuid: str = field(default_factory=lambda: str(uuid.uuid4()))
    created: float = field(default_factory=time.time)
    listed_from: float = 0
    unlisted: int = 0  # Each of these three counts down, once for every listing.
    booting: int = 0
    ending: int = 0


@dataclass(frozen=True)
class Dialect:
    single: Literal["object", "list"] = "object"  # The shape of GET /instance/{uuid}.
    numeric_key_ids: bool = False
    refuses_second_terminate: bool = False
    lists_terminated: bool = False
    running: str = "rented"


@dataclass
class Cloud:
    """`on_launch` returns the new VM's address; the reply waits for it."""

    on_launch: Callable[[Vm], str] = lambda vm: vm.address
    on_terminate: Callable[[Vm], None] = lambda vm: None
    dialect: Dialect = field(default_factory=Dialect)
    tokens: set[str] = field(default_factory=lambda: {TOKEN})
    strangers: set[str] = field(default_factory=set)  # Tokens of other, empty accounts.
    stock: dict[str, int] = field(default_factory=lambda: dict.fromkeys(PRICES, 3))
    prices: dict[str, int | None] = field(default_factory=lambda: dict(PRICES))  # In the inventory.
    delay: float = 0  # For how many seconds a new VM is billed but not shown.
    unlisted: int = 0  # For how many listings a new VM is left out,
    booting: int = 0  # then has no address,
    ending: int = 0  # and lingers after it is terminated.
    # By "METHOD /path"; each call takes the first.
    faults: dict[str, list[Fault]] = field(default_factory=lambda: defaultdict(list))
    vms: list[Vm] = field(default_factory=list)
    keys: list[dict[str, Any]] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)
    url: str = ""

    @property
    def billing(self) -> list[Vm]:
        return [vm for vm in self.vms if vm.status != "terminated"]

    def answer(self, call: str, token: str, body: Any) -> Reply:
        if token not in {*self.tokens, *self.strangers, READ_ONLY_TOKEN}:
            return 401, {"message": f"Invalid token {token}"}
        if call == "POST /account/token/validation":
            return 200, {}
        if token == READ_ONLY_TOKEN and not call.startswith("GET"):
            return 403, {"message": "Read-only token"}
        if token in self.strangers and call == "GET /instance":
            return 200, {"runningInstances": []}
        if token in self.strangers and call.startswith("GET /instance/"):
            return 404, {"message": "Not found"}
        routes: dict[str, Callable[..., Reply]] = {
            "GET /gpu-inventory": self._inventory,
            "GET /instance": self._list,
            "GET /instance/(.+)": self._one,
            "POST /instance/launch": lambda: self._launch(body),
            "POST /instance/terminate": lambda: self._terminate(body),
            "GET /ssh-keys": lambda: (200, {"sshKeys": self.keys}),
            "POST /ssh-keys": lambda: self._add_key(body),
            "DELETE /ssh-keys/(.+)": self._remove_key,
        }
        for pattern, route in routes.items():
            if found := re.fullmatch(pattern, call):
                return route(*found.groups())
        return 404, {"message": "No such route"}

    def _inventory(self) -> Reply:
        inventory = {
            name: {
                "instance_type": {"name": name, "price_cents_per_hour": self.prices[name]},
                "regions_with_capacity_available": [{"name": REGION}] if count else [],
                "capacity_available": count,
            }
            for name, count in self.stock.items()
        }
        return 200, {"gpu_inventory": inventory}

    def _list(self) -> Reply:
        shown = [self._describe(vm) for vm in self._visible()]
        for vm in self.vms:
            if vm.unlisted:
                vm.unlisted -= 1
            elif vm.booting:
                vm.booting -= 1
            if vm.status == "terminating":
                vm.ending -= 1
                vm.status = "terminating" if vm.ending > 0 else "terminated"
        return 200, {"runningInstances": shown}

    def _one(self, wanted: str) -> Reply:
        found = [self._describe(vm) for vm in self._visible() if vm.uuid == wanted]
        if self.dialect.single == "list":
            return 200, {"runningInstances": found}
        return (200, {"runningInstance": found[0]}) if found else (404, {"message": "Not found"})

    def _visible(self) -> list[Vm]:
        vms = self.vms if self.dialect.lists_terminated else self.billing
        return [vm for vm in vms if not vm.unlisted and vm.listed_from <= time.time()]

    def _describe(self, vm: Vm) -> dict[str, Any]:
        price = f"{PRICES[vm.product] / 100:.6f}"
        created = datetime.fromtimestamp(vm.created, timezone.utc)
        return {
            "created": created.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "uuid": vm.uuid,
            "name": vm.name,
            "password": PASSWORD,
            "status": vm.status,
            "os_booted": int(not vm.booting),
            "product": {"name": vm.product, "price_hr": price, "final_price_hr": price},
        } | ({} if vm.booting else {"ip": vm.address, "username": "Ubuntu"})

    def _launch(self, body: Any) -> Reply:
        keys = {key["name"]: key["public_key"] for key in self.keys}
        fields = {"imageId", "productName", "regionName", "instanceName", "sshKeys"}
        if not (
            set(body) <= fields
            and type(body.get("imageId")) is int
            and body["imageId"] in (84, 184)
            and body.get("regionName") in ("any", REGION)
            and set(body.get("sshKeys", [])) <= set(keys)
            and self.stock.get(body.get("productName"))
        ):
            return 422, {"message": "Invalid parameters"}
        public_keys = [keys[name] for name in body.get("sshKeys", [])]
        vm = Vm(body.get("instanceName", ""), body["productName"], public_keys)
        vm.status, vm.unlisted, vm.booting = self.dialect.running, self.unlisted, self.booting
        vm.listed_from = vm.created + self.delay
        vm.address = self.on_launch(vm)
        self.vms.append(vm)
        return 202, {"response": vm.uuid}

    def _terminate(self, body: Any) -> Reply:
        live = [vm for vm in self.billing if vm.status != "terminating"]
        doomed = [vm for vm in live if vm.uuid in body["instanceUuids"]]
        if not doomed and self.dialect.refuses_second_terminate:
            return 400, {"message": "Already terminated"}
        for vm in doomed:
            self.on_terminate(vm)
            vm.status, vm.ending = "terminating" if self.ending else "terminated", self.ending
        return 202, {"response": {"terminated_instances": [self._describe(vm) for vm in doomed]}}

    def _add_key(self, body: Any) -> Reply:
        if not re.fullmatch("[A-Za-z0-9]+", body["name"]) or len(body["publicKey"].split()) < 2:
            return 422, {"message": "Invalid key"}
        identity = len(self.calls) if self.dialect.numeric_key_ids else str(uuid.uuid4())
        self.keys.append({"id": identity, "name": body["name"], "public_key": body["publicKey"]})
        return 200, {"sshKey": {"id": identity, "name": body["name"]}}

    def _remove_key(self, identity: str) -> Reply:
        before, self.keys = self.keys, [key for key in self.keys if str(key["id"]) != identity]
        return (200, {}) if before != self.keys else (404, {"message": "Not found"})


class _Handler(http.server.BaseHTTPRequestHandler):
    cloud: Cloud

    def respond(self) -> None:
        versioned = self.path.startswith("/api/v1/")
        call = f"{self.command} {self.path.removeprefix('/api/v1') if versioned else ''}"
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.cloud.calls.append(call)
        fault = self.cloud.faults[call].pop(0) if self.cloud.faults[call] else None
        if isinstance(fault, int):
            status, reply = fault, {"message": f"Failed for password {PASSWORD}", "vm": PASSWORD}
        else:
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            status, reply = self.cloud.answer(call, token, body)
        if fault == "lost":
            return
        data = json.dumps(reply).encode()[: -1 if fault == "garbled" else None]
        with contextlib.suppress(ConnectionError):  # The caller may have been killed meanwhile.
            self.send_response(502 if fault == "late-502" else status)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After", "0")
            self.send_header("Location", self.path)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = do_DELETE = respond

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextlib.contextmanager
def serve(cloud: Cloud, address: str = "127.0.0.1", port: int = 0) -> Iterator[Cloud]:
    handler = type("Handler", (_Handler,), {"cloud": cloud})
    with _running(http.server.ThreadingHTTPServer((address, port), handler)) as bound:
        cloud.url = f"http://{address}:{bound}"
        yield cloud


@contextlib.contextmanager
def greeter() -> Iterator[str]:
    """`address:port` of something that greets like sshd, for tests that do not log in."""

    class Greet(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            self.request.sendall(b"SSH-2.0-greeter\r\n")

    with _running(socketserver.TCPServer(("127.0.0.1", 0), Greet)) as port:
        yield f"127.0.0.1:{port}"


@contextlib.contextmanager
def _running(server: socketserver.TCPServer) -> Iterator[int]:
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
