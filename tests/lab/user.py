"""A person at the controller, with a home, a key and an ssh_config that belong to the lab."""

import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from . import cgroups, network, toolchain
from .host import Host
from .system import CHECKOUT, STATE, Result, run, write

HOMES, PROJECT, BACKEND = STATE / "homes", STATE / "project", STATE / "backend"
# OpenSSH finds ~ in passwd and ignores $HOME, so each command sees a passwd of its own.
ENTER = 'mount --all --fstab "$1" && cd "$2" && shift 2 && exec "$@"'
# The product's agent sockets have fixed paths under /tmp, so each lab has a /tmp of its own.
TMP = STATE / "tmp"
QUICK_KEX = "curve25519-sha256"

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
        self._write_mounts()

    def prefer_a_quick_key_exchange(self) -> None:
        """OpenSSH 9's first choice takes most of a login's time."""
        write(self.ssh_config, f"KexAlgorithms ^{QUICK_KEX}\n{self.ssh_config.read_text()}", 0o600)

    def _write_mounts(self) -> None:
        """What the user's commands see in place of /etc/passwd and /tmp."""
        write(self.home / ".passwd", f"root:x:0:0:{self.name}:{self.home}:/bin/bash\n")
        mounts = [(self.home / ".passwd", Path("/etc/passwd")), *_tmp_mounts()]
        lines = (f"{source} {target} none rbind\n" for source, target in mounts)
        write(self.home / ".fstab", "".join(lines))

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
        home = ["unshare", "--mount", "sh", "-c", ENTER, "sh", str(self.home / ".fstab"), str(cwd)]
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


def _tmp_mounts() -> list[tuple[Path, Path]]:
    """The lab's /tmp, with the folders of the real one that hold our code or pytest's files."""
    needed = (CHECKOUT, toolchain.CACHE, Path(sys.base_prefix), Path("/tmp/pytest-of-root"))
    names = {path.parts[2] for path in needed if path.is_relative_to("/tmp")}
    for name in names:
        for folder in (Path("/tmp"), TMP):
            (folder / name).mkdir(0o700, parents=True, exist_ok=True)
    TMP.chmod(0o1777)
    return [*((Path("/tmp", name), TMP / name) for name in names), (TMP, Path("/tmp"))]


def create_project() -> None:
    """Copy what Pulumi writes to and link the rest, so that a run leaves the checkout clean."""
    for folder in (PROJECT, BACKEND):
        folder.mkdir(parents=True)
    for file in [*CHECKOUT.glob("examples/Pulumi.*.yaml"), *CHECKOUT.glob("Pulumi*.yaml")]:
        shutil.copy(file, PROJECT)
    for name in ("__main__.py", ".venv"):
        (PROJECT / name).symlink_to(CHECKOUT / name)
