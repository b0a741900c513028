"""Massed Compute's VM API.

Replies carry each VM's password in clear text, so this module returns only the fields it names.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import httpx

from ..node.protocol.errors import Failure

_BASE_URL = "https://vm.massedcompute.com"
_PAUSES = (1, 2, 4, 8, 16)
_NEW_TOKEN = (
    f"Make a full-access token at {_BASE_URL}/settings/api and run "
    "`pulumi config set --secret massedComputeToken`."
)
_REMEDIES = {
    401: f"The token is not valid. {_NEW_TOKEN}",
    402: "Set up automatic recharge in the account's billing settings.",
    403: f"The token is read-only. {_NEW_TOKEN}",
    422: "Check massedCompute's product, image and region: not every image fits every product.",
    429: "The API is limiting requests. Try again in a few minutes.",
}


class ApiError(Failure):
    """`status` is the HTTP status, or None if there was no usable reply."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status

    @property
    def refused(self) -> bool:
        """Whether the request certainly had no effect."""
        return self.status is not None and 400 <= self.status < 500 and self.status != 408


@dataclass(frozen=True)
class Vm:
    uuid: str
    name: str
    status: str
    login: str | None  # user@address, once the system has booted
    hourly_price: float | None
    launched_at: str | None  # ISO 8601, in UTC

    @property
    def ending(self) -> bool:
        return self.status in ("terminating", "deleting")


@dataclass(frozen=True)
class Offer:
    regions: list[str]  # Where it is in stock.
    hourly_price: float | None


@dataclass(frozen=True)
class Key:
    id: str
    name: str
    public_key: str


class Account:
    def __init__(self, token: str) -> None:
        if not re.fullmatch(r"[!-~]+", token.strip()):
            raise ApiError(f"massedComputeToken is missing or is not a token. {_NEW_TOKEN}")
        self._token = token.strip()
        base = os.environ.get("MASSED_COMPUTE_API_BASE_URL") or _BASE_URL
        self._url = base.rstrip("/") + "/api/v1"

    def accepts_token(self) -> bool:
        try:
            self._send("POST", "/account/token/validation", {})
        except ApiError as error:
            if error.status not in (401, 403):
                raise
            return False
        return True

    def offers(self) -> dict[str, Offer]:
        """By product name."""
        with self._reply("GET", "/gpu-inventory") as reply:
            return {name: _offer(entry) for name, entry in reply["gpu_inventory"].items()}

    def vms(self) -> list[Vm]:
        with self._reply("GET", "/instance") as reply:
            return _vms(reply["runningInstances"])

    def vm(self, uuid: str) -> Vm | None:
        """None only if the VM is neither in the list nor at its own URL."""
        if listed := [vm for vm in self.vms() if vm.uuid == uuid]:
            return listed[0]
        with _unless_missing(), self._reply("GET", f"/instance/{uuid}") as reply:
            found = reply["runningInstance" if "runningInstance" in reply else "runningInstances"]
            return next((vm for vm in _vms(found) if vm.uuid == uuid), None)
        return None

    def launch(self, name: str, product: str, image: int, region: str, keys: Sequence[str]) -> str:
        """Not idempotent: after an error that is not `refused`, the VM may exist."""
        order = {"instanceName": name, "productName": product, "imageId": image}
        order |= {"regionName": region, "sshKeys": list(keys)}
        with self._reply("POST", "/instance/launch", order, idempotent=False) as reply:
            if not re.fullmatch(r"[\w-]+", reply["response"]):
                raise ValueError
            return str(reply["response"])

    def terminate(self, uuid: str) -> None:
        self._send("POST", "/instance/terminate", {"instanceUuids": [uuid]})

    def ssh_keys(self) -> list[Key]:
        with self._reply("GET", "/ssh-keys") as reply:
            keys = reply["sshKeys"] or []
            return [Key(str(key["id"]), key["name"], key.get("public_key") or "") for key in keys]

    def add_key(self, name: str, public_key: str) -> None:
        self._send("POST", "/ssh-keys", {"name": name, "publicKey": public_key})

    def remove_key(self, key: Key) -> None:
        with _unless_missing():
            self._send("DELETE", f"/ssh-keys/{key.id}")

    @contextlib.contextmanager
    def _reply(
        self, method: str, path: str, body: object = None, *, idempotent: bool = True
    ) -> Iterator[Any]:
        """The reply's JSON. Parsing errors are replaced, since they could quote a password."""
        response = self._send(method, path, body, idempotent=idempotent)
        try:
            yield response.json()
        except (AttributeError, LookupError, TypeError, ValueError):
            raise ApiError(
                f"Massed Compute's reply to {method} {path} is not understood."
            ) from None

    def _send(
        self, method: str, path: str, body: object = None, *, idempotent: bool = True
    ) -> httpx.Response:
        headers = {"Authorization": f"Bearer {self._token}"}
        pauses = list(_PAUSES)
        while True:
            try:
                response = httpx.request(
                    method, self._url + path, json=body, headers=headers, timeout=60
                )
            except (httpx.HTTPError, httpx.InvalidURL) as cause:
                kind, asked = type(cause).__name__, ""
                error = ApiError(f"No reply to {method} {self._url}{path} ({kind}).")
            else:
                if response.is_success:
                    return response
                error, asked = self._error(response), response.headers.get("Retry-After", "")
            if not pauses or not (error.status == 429 or (idempotent and not error.refused)):
                raise error
            pause = pauses.pop(0)
            time.sleep(min(int(asked), 60) if asked.isdecimal() else pause)

    def _error(self, response: httpx.Response) -> ApiError:
        status, request, said = response.status_code, response.request, ""
        with contextlib.suppress(AttributeError, ValueError):
            body = response.json()
            message = body.get("message") or body.get("error")
            if isinstance(message, str) and "passw" not in message.lower():
                said = f" ({message.replace(self._token, '[token]')[:200]})"
        text = f"Massed Compute answered {status}{said} to {request.method} {request.url.path}."
        return ApiError(f"{text} {_REMEDIES.get(status, '')}".strip(), status)


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != 404:
            raise


def _offer(entry: Any) -> Offer:
    named = [region["name"] for region in entry.get("regions_with_capacity_available") or []]
    regions = ["any", *named] if entry.get("capacity_available", len(named)) else []
    cents = _number((entry.get("instance_type") or {}).get("price_cents_per_hour"))
    return Offer(regions, cents / 100 if cents else None)


def _vms(found: Any) -> list[Vm]:
    entries = [found] if isinstance(found, dict) and found else found or []
    return [vm for vm in map(_vm, entries) if vm.status != "terminated"]


def _vm(entry: Any) -> Vm:
    product = entry.get("product") or {}
    user, address = entry.get("username"), entry.get("ip")
    booted = entry.get("os_booted") in (1, "1") and user and address
    return Vm(
        uuid=entry["uuid"],
        name=entry.get("name") or "",
        status=str(entry.get("status")).lower(),
        login=f"{user}@{address}" if booted else None,
        hourly_price=_number(product.get("final_price_hr") or product.get("price_hr")),
        launched_at=_moment(entry.get("created")),
    )


def _number(value: object) -> float | None:
    return float(str(value)) if re.fullmatch(r"\d+(\.\d+)?", str(value)) else None


def _moment(value: object) -> str | None:
    try:  # Python 3.10 reads neither the Z nor every length of fraction.
        moment = datetime.fromisoformat(re.sub(r"\.\d+|Z$", "", str(value)))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).astimezone(timezone.utc).isoformat()
