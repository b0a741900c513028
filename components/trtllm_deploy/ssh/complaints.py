"""Turns what `ssh` printed into a message with the cause and the remedy."""

import re
import shlex

from ..node.protocol.errors import Absent, Failure
from . import local_tools, ssh_config
from .ssh_config import Hop, Login

_THROUGH_A_PROXY = "by UNKNOWN port"  # ssh's words for a proxy that ended before the handshake
_NOISE = re.compile(
    f"Permanently added|kex_exchange_identification|{_THROUGH_A_PROXY}|stdio forwarding failed"
)


class ChangedKey(Failure):
    """The host presented a key other than the trusted one."""


def approval_url(said: str) -> str:
    """The link in a server's banner, as Tailscale SSH sends while it waits for an approval."""
    return "".join(re.findall(r"https://[!-~]+", said)[-1:])


def awaited_approval(said: str) -> bool:
    """False if the login failed for a reason of its own. A legal notice may have a link too."""
    return not re.search(r"Permission denied|verification failed|banner exchange|channel \d", said)


def explain(login: Login, said: str) -> Failure:
    name, host = login.name, login.host
    if "Host key verification failed" in said:
        if _THROUGH_A_PROXY not in said:
            return _changed_key(name, host)
        return Failure(
            f"{name}: the key of a jump host is unknown or has changed. `ssh {_typed(host)}` shows "
            "which, and what to do."
        )
    if "Too many authentication failures" in said:
        return Failure(
            f"{name}: the server hung up after too many of your agent's keys. Name the right one "
            "with IdentityFile in ~/.ssh/config."
        )
    if denied := re.search(r"(\S+@\S+): Permission denied", said):
        hops = {f"{each.user}@{each.address}": each for each in (*login.jumps, host)}
        remedies = _for_a_refusal(hops.get(denied[1], host))
        return Failure(f"{name}: {denied[1]} accepts none of your SSH keys. {remedies}")
    lines = [each.strip() for each in said.splitlines() if each.strip() and not _NOISE.search(each)]
    cause = "; ".join(each.removeprefix("ssh: ").rstrip(".") for each in lines[-2:])
    return Absent(
        f"{name} cannot be reached at {host.address}, port {host.port}: "
        f"{cause or 'the connection closed'}. Check that it is on, and that `ssh {_typed(host)}` "
        "works."
    )


def _changed_key(name: str, hop: Hop) -> Failure:
    entry = shlex.quote(hop.address if hop.port == 22 else f"[{hop.address}]:{hop.port}")
    return ChangedKey(
        f"{name}: the host key of {hop.address} has changed, so nothing was sent to it. If the "
        f"machine was reinstalled or the address was reused, run `ssh-keygen -R {entry}`, accept "
        f"the new key with `ssh {_typed(hop)}`, and run `pulumi up` again."
    )


def _for_a_refusal(hop: Hop) -> str:
    remedies = [
        f"{file} could not be opened: run `ssh-add {shlex.quote(str(file))}`, or set the secret "
        "sshKeyPassphrase."
        for file in ssh_config.identity_files(hop.target)
        if local_tools.run("ssh-keygen", "-y", "-P", "", "-f", file).returncode
    ][:1]
    if certificates := ssh_config.options(hop.target).get("certificatefile"):
        remedies.append(f"Check that your certificate {certificates[0]} has not expired.")
    else:
        remedies.append(f"Add yours with `ssh-copy-id {_typed(hop)}`.")
    if hop.user == "ubuntu":
        remedies.append("On Massed Compute the login is `Ubuntu`, with a capital U.")
    return " ".join(remedies)


def _typed(hop: Hop) -> str:
    return shlex.join(ssh_config.arguments(hop.target))
