"""The port and the addresses that the gateway listens on."""

import contextlib
import ipaddress
import json
import socket

from ... import protocol
from ...host import system
from ...protocol.errors import Failure


def port(planned: protocol.Gateway, now: int, engines: set[int]) -> int:
    """While an engine has the planned port, the gateway stays on its old one, or on none."""
    if planned.port == now or planned.port not in engines:
        return planned.port
    return 0 if now in {each.port for each in planned.upstreams if not each.remote} else now


def require_free(port: int) -> None:
    """HAProxy would wait for a port that is taken, and stop listening meanwhile."""

    def is_free() -> bool:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            probe.bind(("", port))
            return True
        if system.run("ss", "-Hltn", "sport", "=", f":{port}"):
            raise Failure(
                f"Port {port} is in use: `sudo ss -ltnp 'sport = :{port}'` shows by what. "
                "Stop that, or change `gateway.port`."
            )
        return False

    if not system.wait(is_free, 90):  # for the closed connections of an engine that had it
        raise Failure(f"Port {port} is still in use. Change `gateway.port`.")


def addresses(listen: str) -> list[str]:
    """Those that this host has now of an interface's name or an address, IPv4 first."""
    found = _by_interface()
    with contextlib.suppress(ValueError):
        wanted = str(ipaddress.ip_address(listen))
        return [wanted] if any(wanted in each for each in found.values()) else []
    return found.get(listen, [])


def require_address(listen: str) -> None:
    if not addresses(listen):
        choices = [f"{name} ({each[0]})" for name, each in _by_interface().items() if each]
        raise Failure(
            f"gateway.listen: {listen} is no address of this host, nor an interface that has one. "
            f"Bring it up, or choose from {', '.join(choices)}."
        )


def _by_interface() -> dict[str, list[str]]:
    """Leaves out link-local addresses, and the temporary ones that IPv6 replaces daily."""
    return {
        interface["ifname"]: [
            each["local"]
            for each in interface.get("addr_info", ())
            if each.get("scope") != "link" and not each.get("temporary")
        ]
        for interface in json.loads(system.run("ip", "-json", "address"))
    }
