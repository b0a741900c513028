"""What a unit's processes use while the server is idle, read from the host's /proc."""

import os
import statistics
import time

from ..host import Host

WINDOW_SECONDS = 10  # holds one of the supervisor's probes


def usage(host: Host, unit: str, windows: int) -> dict[str, float]:
    main = host.ssh('systemctl show --value --property MainPID "$1"', unit).stdout.strip()
    client = host.ssh('pgrep --parent "$1" --exact docker', main).stdout.strip()
    pids = {"supervisor": main, "docker_client": client}
    samples = [_window(host, pids) for _ in range(windows)]
    return {name: statistics.median(each[name] for each in samples) for name in samples[0]}


def _window(host: Host, pids: dict[str, str]) -> dict[str, float]:
    before = {name: _cpu_seconds(host, pid) for name, pid in pids.items()}
    time.sleep(WINDOW_SECONDS)
    figures = {}
    for name, pid in pids.items():
        used = _cpu_seconds(host, pid) - before[name]
        pages = int(host.path(f"/proc/{pid}/statm").read_text().split()[1])
        figures[f"{name}_cpu_percent"] = 100 * used / WINDOW_SECONDS
        figures[f"{name}_mb"] = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
    return figures


def _cpu_seconds(host: Host, pid: str) -> float:
    """User and system time, of all its threads and of the children that it has waited for."""
    fields = host.path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
