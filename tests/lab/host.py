"""One machine of the lab: a systemd-nspawn guest on an overlay of the Debian file system."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
from pathlib import Path
from typing import Any

from . import cgroups, debian, images, network
from .faults import FAULTS
from .libraries import libraries
from .provision import GPUS, provision, write_lan_profile
from .spec import HostSpec
from .system import NAME, PATH, STATE, LabError, Result, run, spawn, wait_until, write

HOSTS = STATE / "hosts"
DISKS = ("upper", "docker", "containerd", "state")
# Docker in a guest needs cgroup v2 of its own, writable network settings and every system call.
NSPAWN_ENVIRONMENT = {
    "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1",
    "SYSTEMD_NSPAWN_API_VFS_WRITABLE": "network",
    "SYSTEMD_SECCOMP": "0",
}
BOOTED = """set -e
systemctl is-active ssh; systemctl is-active docker; test ! -e /run/nologin
ip route | grep ^default
"""


class Host:
    """A handle with no state of its own, so it stays good across reboots and replacements."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = HOSTS / name
        self.root = self.folder / "root"
        self.state = self.folder / "state"
        self._id = f"host-{name}"

    def __repr__(self) -> str:
        return f"Host({self.name!r})"

    @property
    def spec(self) -> HostSpec:
        return HostSpec(**json.loads((self.folder / "spec.json").read_text()))

    @property
    def address(self) -> str:
        return self.spec.address

    @property
    def host_key(self) -> str:
        return " ".join((self.root / "etc/ssh/ssh_host_ed25519_key.pub").read_text().split()[:2])

    @property
    def running(self) -> bool:
        return cgroups.populated(self._id)

    def create(self, spec: HostSpec) -> None:
        self._make_disks(spec)
        self._mount_root()
        provision(self.root, self.state, spec)

    def save(self) -> None:
        """Copy the disks as they are at one moment, for `rewind`."""
        (self.folder / "saved").mkdir()
        with cgroups.frozen(self._id):
            run("cp", "--archive", *(self.folder / part for part in DISKS), self.folder / "saved")

    def rewind(self) -> None:
        """Cut the power, and boot from the disks that `save` copied."""
        spec, saved = self.spec, (self.folder / "saved").rename(STATE / f"saved-{self.name}")
        self.remove()
        self._make_disks(spec)
        run("cp", "--archive", *saved.iterdir(), self.folder)
        shutil.rmtree(saved)
        self._mount_root()
        self.power_on()

    def remove(self) -> None:
        self.power_off(hard=True)
        run("umount", "--lazy", self.root)
        if self.spec.containerd_store:
            run("umount", "--lazy", self.folder / "containerd")
        run("rm", "-rf", "--one-file-system", self.folder)

    def power_on(self) -> None:
        """Boot, and return once sshd and Docker are up."""
        if self.running:
            return
        self.power_off()  # tidies up after a host that shut itself down
        network.plug(self.spec)
        network.set_cable(self.spec, not self._fault_file("cut-fabric").exists())
        log = self.folder / "boot.log"
        spawn([*cgroups.inside(self._id), *self._nspawn()], log, NSPAWN_ENVIRONMENT)
        wait_until(self._init, f"{self.name} to start: see {log}")
        wait_until(lambda: self.ssh(BOOTED, check=False).ok, f"{self.name} to boot: see {log}", 120)

    def power_off(self, *, hard: bool = False) -> None:
        """Shut down in order or, with `hard`, as in a power cut, of which no peer is told."""
        if not hard and (init := self._init()):
            os.kill(init, signal.SIGRTMIN + 4)
            wait_until(lambda: not self.running, f"{self.name} to shut down", 120)
        network.unplug(self.spec)
        cgroups.remove(self._id)

    def reboot(self, *, hard: bool = False) -> None:
        self.power_off(hard=hard)
        self.power_on()

    def move(self, address: str) -> None:
        """Take a new LAN address without a reboot, as with a new DHCP lease."""
        network.readdress(self.spec, address)
        self._record(dataclasses.replace(self.spec, address=address))
        if self.spec.kind == "spark":
            write_lan_profile(self.root, self.spec)
            self.ssh("netplan generate && nmcli connection reload && nmcli device reapply enP7s7")

    def fit_gpus(self, count: int) -> None:
        """Change how many GPUs the host has."""
        self._record(dataclasses.replace(self.spec, gpus=count))
        write(self.state / "gpus.json", json.dumps([GPUS[self.spec.kind]] * count))

    def command(self, script: str, *arguments: str) -> list[str]:
        """The argument list that runs a bash script on the host as root, with no need for sshd."""
        if not (init := self._init()):
            raise LabError(f"{self.name} is powered off")
        environment = [f"PATH={PATH}", "HOME=/root", "LANG=C.UTF-8", f"LOGIN={self.spec.login}"]
        enter = ["nsenter", "--all", f"--target={init}", "env", "-i", *environment]
        return [*enter, "bash", "-c", script, "bash", *arguments]

    def ssh(
        self,
        script: str,
        *arguments: str,
        stdin: str = "",
        check: bool = True,
        timeout: float = 120,
    ) -> Result:
        return run(*self.command(script, *arguments), stdin=stdin, check=check, timeout=timeout)

    def path(self, path: str) -> Path:
        """Where this machine sees a file of the running host."""
        return Path(f"/proc/{self._init()}/root") / path.lstrip("/")

    def network(self) -> contextlib.AbstractContextManager[None]:
        """Within this context, 127.0.0.1 is the host's."""
        return network.entered(self._id)

    def authorize(self, public_key: str) -> None:
        """Let a key log in, as ssh-copy-id would."""
        script = 'cd && umask 077 && mkdir -p .ssh && echo "$1" >>.ssh/authorized_keys'
        self.ssh('runuser -u "$LOGIN" -- sh -c "$1" sh "$2"', script, public_key.strip())

    def starts(self) -> list[dict[str, Any]]:
        """A record for each time that the engine started with its first rank here."""
        lines = (self.state / "starts.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def requests(self) -> list[dict[str, Any]]:
        """Each generation that has ended: `port`, `model`, `as`, `tokens` and `outcome`."""
        file = self.state / "requests.jsonl"
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    def fault(self, name: str, argument: object = None) -> None:
        if name.partition("@")[0] not in FAULTS:
            raise LabError(f"No fault is called {name}. There are: {', '.join(FAULTS)}")
        fault = FAULTS[name.partition("@")[0]]
        value = fault.default if argument is None else str(argument)
        if fault.inject:
            self.ssh(f"set -e\n{fault.inject}", value)
        if fault.clear or not fault.inject:
            write(self._fault_file(name), value)
        if name == "cut-fabric" and self.running:
            network.set_cable(self.spec, connected=False)

    def clear(self, name: str = "*") -> None:
        """End one fault, or all."""
        for file in (self.state / "faults").glob(name):
            file.unlink(missing_ok=True)
            if script := FAULTS[file.name.partition("@")[0]].clear:
                self.ssh(script, check=False)  # a reboot or a restart may have ended it already
            if file.name == "cut-fabric" and self.running:
                network.set_cable(self.spec, connected=True)

    def _make_disks(self, spec: HostSpec) -> None:
        for part in ("root", "work", *DISKS):
            (self.folder / part).mkdir(parents=True)
        self._record(spec)
        if spec.containerd_store:
            run("mount", "-t", "tmpfs", "-o", "size=500g", "store", self.folder / "containerd")

    def _mount_root(self) -> None:
        layers = f"lowerdir={debian.host()},upperdir={self.folder}/upper,workdir={self.folder}/work"
        run("mount", "-t", "overlay", "-o", layers, "overlay", self.root)

    def _fault_file(self, name: str) -> Path:
        return self.state / "faults" / name

    def _record(self, spec: HostSpec) -> None:
        write(self.folder / "spec.json", json.dumps(dataclasses.asdict(spec)))

    def _init(self) -> int | None:
        """The id, on this machine, of the host's systemd."""
        with contextlib.suppress(OSError):
            for pid in (
                (cgroups.path(self._id) / "payload/init.scope/cgroup.procs").read_text().split()
            ):
                if f"\nNSpid:\t{pid}\t1\n" in Path(f"/proc/{pid}/status").read_text():
                    return int(pid)
        return None

    def _nspawn(self) -> list[str]:
        return [
            "systemd-nspawn",
            "--quiet",
            "--boot",
            f"--directory={self.root}",
            f"--machine={NAME}-{self.name}",
            f"--hostname={self.name}",
            "--register=no",
            "--keep-unit",
            "--capability=all",
            "--resolv-conf=off",
            "--timezone=off",
            "--link-journal=no",
            "--console=passive",
            f"--network-namespace-path={network.namespace(self._id)}",
            f"--bind={self.folder}/docker:/var/lib/docker",
            f"--bind={self.folder}/containerd:/var/lib/containerd",
            f"--bind={self.state}:/var/lib/lab",
            f"--bind={libraries()}:/usr/lib/lab/libraries",
            f"--bind-ro={images.engine_root()}:/usr/lib/lab/engine-root",
        ]
