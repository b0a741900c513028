"""Hosts outside the group that this one has a link to, and whether copying to them pays.

A copy to a host on the same network saves the uplink. One to a distant host would cross it, and
in the slow direction, so that host downloads for itself.
"""

import ipaddress
import socket
import struct
import time
from functools import partial

from .. import protocol
from ..host import link_key, system
from ..protocol import paths
from .peers import CIPHERS, Remote, together

PRIVATE_SECONDS = 0.02  # the longest round trip to a private address, which may be on Wi-Fi
PUBLIC_SECONDS = 0.003  # and to a public one, which is then in the same data centre
MEMO_SECONDS = 60
_ROUND_TRIP = struct.Struct("68xI")  # in struct tcp_info, in microseconds


def everyone() -> list[Remote]:
    logins = (system.load(protocol.Connect, each) for each in link_key.FOLDER.glob("*.json"))
    hosts = [each.host for each in logins if each]
    return [*filter(None, together(partial(linked, each) for each in hosts))]


def linked(host: str) -> Remote | None:
    """The host of this name, if it is near."""
    login = link_key.login(host)
    if not (login and _is_near(login.address, login.port)):
        return None
    return Remote(host, login.address, [link_key.ssh(host, f"-oCiphers={CIPHERS}")])


def _is_near(address: str, port: int) -> bool:
    """Remembered for a while, as sshd shuts out an address that often connects and leaves."""
    memo = paths.RUNTIME / "near" / protocol.digest(address, port)
    if not memo.exists() or time.time() - memo.stat().st_mtime > MEMO_SECONDS:
        try:
            verdict = _measure(address, port)
        except OSError:
            return False
        system.save(memo, verdict)
        memo.touch()
    return bool(system.load(bool, memo))


def _measure(address: str, port: int) -> bool:
    """By the kernel's own timing of the handshake, which a busy host does not distort."""
    with socket.create_connection((address, port), 3) as link:
        info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ROUND_TRIP.size)
        is_private = ipaddress.ip_address(link.getpeername()[0]).is_private
    seconds: float = _ROUND_TRIP.unpack(info)[0] / 1e6
    return seconds < (PRIVATE_SECONDS if is_private else PUBLIC_SECONDS)
