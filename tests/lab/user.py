"""A person at the controller, with a home, a key and an ssh_config that belong to the lab."""

import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from . import cgroups, network, toolchain
from .host import Host
from .system import CHECKOUT, STATE, Result, run, write

HOMES, PROJECT, BACKEND = STATE / "homes", STATE / "project", STATE / "backend"
# OpenSSH finds ~ in passwd and ignores $HOME, so each command sees a passwd of its own.
ENTER = 'mount --bind "$1" /etc/passwd && cd "$2" && shift 2 && exec "$@"'

Environment = Mapping[str, str | None]


class User:
    def __init__(self, name: str) -> None:
        self.name = name
        self.home = HOMES / name
        self.key = self.home / ".ssh/id_ed25519"
        self.ssh_config = self.home / ".ssh/config"
        self.known_hosts = self.home / ".ssh/known_hosts"

    @property
    def public_key(self) -> str:
        return self.key.with_suffix(".pub").read_text().strip()

    def create(self) -> None:
        self.key.parent.mkdir(0o700, parents=True)
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", self.name, "-f", self.key)
        write(self.ssh_config, "Include hosts/*\n", 0o600)
        write(self.known_hosts, "")
        write(self.home / ".passwd", f"root:x:0:0:{self.name}:{self.home}:/bin/bash\n")

    def introduce(self, host: Host) -> None:
        """Make `ssh NAME` work."""
        host.authorize(self.public_key)
        self.alias(host)
        self.trust(host)

    def alias(self, host: Host, name: str | None = None, **options: object) -> None:
        """Write ~/.ssh/hosts/NAME, with ssh_config options such as `ProxyJump="spark-b"`."""
        settings = {"HostName": host.address, "User": host.spec.login, **options}
        lines = [f"Host {name or host.name}", *(f"  {k} {v}" for k, v in settings.items())]
        write(self.home / ".ssh/hosts" / (name or host.name), "\n".join(lines) + "\n", 0o600)

    def trust(self, host: Host) -> None:
        """Put the host's key in known_hosts, in place of any other for its address."""
        lines = self.known_hosts.read_text().splitlines()
        kept = [line for line in lines if not line.startswith(f"{host.address} ")]
        write(self.known_hosts, "\n".join([*kept, f"{host.address} {host.host_key}", ""]))

    def run(
        self,
        *argv: str | Path,
        stdin: str = "",
        check: bool = True,
        timeout: float = 300,
        env: Environment | None = None,
        cwd: Path = PROJECT,
        on: Host | None = None,
        offline: bool = False,
    ) -> Result:
        """Run on the controller's network, or `on` a host's, or `offline` with only loopback."""
        command = self.command(*argv, cwd=cwd, on=on, offline=offline)
        return run(*command, stdin=stdin, check=check, timeout=timeout, env=self.environment(env))

    def popen(
        self, *argv: str | Path, env: Environment | None = None, cwd: Path = PROJECT
    ) -> "subprocess.Popen[str]":
        """Start a command as the leader of a process group, with both its streams in `stdout`."""
        return subprocess.Popen(
            self.command(*argv, cwd=cwd),
            env=self.environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def command(
        self, *argv: str | Path, cwd: Path = PROJECT, on: Host | None = None, offline: bool = False
    ) -> list[str]:
        place = network.inside(f"host-{on.name}" if on else "controller")
        if offline:
            place = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        home = ["unshare", "--mount", "sh", "-c", ENTER, "sh", str(self.home / ".passwd"), str(cwd)]
        return [*cgroups.inside("controller"), *place, *home, *map(str, argv)]

    def environment(self, changes: Environment | None = None) -> dict[str, str]:
        """Nothing is inherited, so no real agent, token or backend is in reach. None unsets."""
        tools = toolchain.environment(STATE / "pulumi-home")
        variables = {
            **tools,
            "PATH": f"{CHECKOUT}/.venv/bin:{tools['PATH']}:/usr/sbin:/sbin",
            "HOME": str(self.home),
            "USER": "root",
            "LANG": "C.UTF-8",
            "PULUMI_BACKEND_URL": f"file://{BACKEND}",
            "PULUMI_CONFIG_PASSPHRASE": "",
            **(changes or {}),
        }
        return {name: value for name, value in variables.items() if value is not None}


def create_project() -> None:
    """Copy what Pulumi writes to and link the rest, so that a run leaves the checkout clean."""
    for folder in (PROJECT, BACKEND):
        folder.mkdir(parents=True)
    for file in [*CHECKOUT.glob("examples/Pulumi.*.yaml"), *CHECKOUT.glob("Pulumi*.yaml")]:
        shutil.copy(file, PROJECT)
    for name in ("__main__.py", ".venv"):
        (PROJECT / name).symlink_to(CHECKOUT / name)
