"""The unit's main process: runs one release, and restarts all its ranks together."""

import contextlib
import dataclasses
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from .. import protocol
from ..cluster import peers
from ..diagnosis import engine_log
from ..host import system, systemd
from ..protocol import Slot, paths
from ..protocol.errors import Absent, Failure
from . import draining, probe, ranks, releases, rules, stage, waking, yielding

PORT_SECONDS = 90  # a socket in TIME_WAIT holds the port for 60 s
RANK_FAILED = "Failed to initialize executor on rank"


def supervise(name: str = "") -> int:
    identity = releases.wanted(Slot(name))
    if not identity:
        print("No release has worked on this host yet. Run `pulumi up`.")
        return 0
    supervisor = Supervisor(Slot(name), identity)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if supervisor.container.peers:
        threading.Thread(target=yielding.watch, args=[supervisor.container], daemon=True).start()
    try:
        return supervisor.run()
    except SystemExit:
        supervisor.rules.starts = 0
        supervisor.publish("stopped")
        return 0


class _Unwanted(Exception):
    """The gateway no longer wants a model that loads on demand."""


class Supervisor:
    def __init__(self, slot: Slot, identity: str) -> None:
        self.slot, release = slot, releases.load(slot, identity)
        self.server, self.container = release.server, stage.load(release.container)
        self.waking = waking.Waking(slot, on_demand=releases.status(slot).on_demand)
        self.waking.is_wanted()
        self.published, before = releases.Status(), releases.status_of(slot, identity)
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.status = dataclasses.replace(before, release=identity, boot=boot)
        # The count of starts survives a reboot. Otherwise a model that freezes the host would
        # be started again for ever.
        by_hand = before.phase == "gave-up" and before.boot == boot
        self.rules = rules.Rules(_limits(slot), time.monotonic, 0 if by_hand else before.starts)
        if before.phase == "loading" and before.boot != boot:
            self.record(
                "The host went down while the model loaded, most likely out of memory",
                engine_log.Log(),
            )

    def publish(self, phase: str, detail: str = "") -> None:
        self.status.phase, self.status.detail = phase, detail
        self.status.starts, self.status.on_demand = self.rules.starts, self.waking.on_demand
        if self.status != self.published:
            if phase != self.published.phase or (
                phase == "waiting" and detail != self.published.detail
            ):
                print(f"supervisor: {phase}{': ' if detail else ''}{detail}", flush=True)
            releases.publish(self.slot, self.status)
            self.published = dataclasses.replace(self.status)

    def run(self) -> int:
        while self.waking.on_demand or not self.rules.exhausted:
            if not self.waking.is_wanted():
                self.sleep()
            if self.rules.delay:
                self.publish("waiting", f"{self.rules.delay:g} s before the next start")
                time.sleep(self.rules.delay)
            log = engine_log.Log()
            try:
                reason = self.serve(self.launch(), log)
            except Failure as error:
                self.rules.launched()
                reason = str(error)
            except _Unwanted:
                continue
            self.record(reason, log)
            if self.waking.on_demand and (self.rules.exhausted or not self.rules.serving_since):
                self.stay_failed()
        self.publish(
            "gave-up",
            f"after {self.rules.starts} starts. Fix the cause, then run `pulumi up --refresh`",
        )
        return systemd.GAVE_UP

    def sleep(self) -> None:
        """Frees the GPUs of every host, and waits until the gateway wants this model."""
        self.rules.starts, self.status.overdue, next_try = 0, False, 0.0
        while not self.waking.is_wanted():
            if time.monotonic() > next_try:  # a peer that is away may still have its rank
                cleared = ranks.remove(self.slot, self.container.peers)
                next_try = float("inf") if cleared else time.monotonic() + 10
            self.publish("asking" if self.waking.on_trial else "asleep")
            time.sleep(waking.POLL_SECONDS)

    def stay_failed(self) -> None:
        """A model that loads on demand is not tried again until it has been asked for anew."""
        ranks.remove(self.slot, self.container.peers)
        self.publish("failed")
        while self.waking.is_wanted() and self.waking.on_demand:
            time.sleep(waking.POLL_SECONDS)

    def launch(self) -> "subprocess.Popen[bytes]":
        """Starts the ranks, and waits for as long as a host cannot take one."""
        self.publish("waiting", "clearing old ranks")
        others, at_once = self.container.peers, True
        while True:
            try:
                return self.start_ranks(at_once=at_once)
            except Absent as error:
                self.publish("waiting", str(error))
            at_once = False  # wait for the peers first, or each try starts a container
            self.pause()
            while not all(peers.ask_all(others, "present", self.slot.name, seconds=10)):
                self.pause()

    def pause(self) -> None:
        time.sleep(0.5)
        if not self.waking.is_wanted():
            raise _Unwanted

    def start_ranks(self, *, at_once: bool) -> "subprocess.Popen[bytes]":
        """Replaces the old ranks on every host, and returns the head's `docker run`."""
        file = releases.options_file(self.slot, self.status.release)
        env = [f"--env={key}={value}" for key, value in self.server.env.items()]
        options = [f"--volume={file}:{paths.Inside.OPTIONS}:ro", *env]
        with ranks.starting_peers(self.container) as wait_for_peers:
            ranks.make_room(self.container, self.server.port)
            if not at_once:
                wait_for_peers()
            self.wait_for_port()
            return ranks.start_head(self.container, options, self.server.command, wait_for_peers)

    def wait_for_port(self) -> None:
        port, deadline = self.server.port, time.monotonic() + PORT_SECONDS
        while not ranks.port_is_free(port, host_network=bool(self.container.hostfile)):
            if time.monotonic() > deadline:
                raise Failure(
                    f"Port {port} is in use. `sudo ss -ltnp 'sport = :{port}'` shows by what"
                )
            self.publish("waiting", f"for port {port} to be free")
            ranks.drop_closed_connections(port)
            time.sleep(0.2)

    def serve(self, process: "subprocess.Popen[bytes]", log: engine_log.Log) -> str:
        """Watches the engine until it has to end, and says why."""
        self.rules.launched()
        self.status.launched = time.time()
        watcher = probe.Probe(self.server, self.rules, self.container)
        try:
            for line in self.output(process):
                if line is None:
                    self.tick(log, watcher)
                    if verdict := self.rules.verdict():
                        return (
                            f"{verdict}: {watcher.last_answer}" if watcher.last_answer else verdict
                        )
                elif line and not watcher.consumes(line):
                    print(line, flush=True)
                    log.feed(line)
                    if RANK_FAILED in line:
                        self.rules.rank_failed()
            return f"The server exited with status {process.wait()}"
        finally:
            watcher.close()
            process.kill()
            process.communicate()

    def output(self, process: "subprocess.Popen[bytes]") -> Iterator[str | None]:
        """Yields the engine's lines, and None whenever it is time to look at the clock."""
        assert process.stdout
        rest, looked = b"", 0.0
        while True:
            at_rest = 2 * waking.POLL_SECONDS if self.waking.on_demand else 1
            pause = at_rest if self.status.phase in ("serving", "stopping") else 0.03
            due = looked + pause
            if select.select([process.stdout], [], [], max(0, due - time.monotonic()))[0]:
                chunk = os.read(process.stdout.fileno(), 65536)
                self.rules.spoke()
                *lines, rest = re.split(rb"[\r\n]", rest[-65536:] + (chunk or b"\n"))
                yield from (line.decode(errors="replace") for line in lines)
                if not chunk:
                    return
            if time.monotonic() >= due:  # a busy engine logs a line for each token
                looked = time.monotonic()
                yield None

    def tick(self, log: engine_log.Log, watcher: probe.Probe) -> None:
        with contextlib.suppress(Failure):
            self.rules.limit(_limits(self.slot))
        self.status.warnings = list(log.warnings)
        if not self.waking.is_wanted():
            self.publish("stopping")
            if not (self.rules.serving_since and self.has_requests()):
                raise _Unwanted
        elif self.rules.serving_since is None:
            detail = "waiting for the first token" if log.phase == "serving" else log.phase
            self.publish("loading", detail)
        else:
            self.status.load_seconds = self.rules.load_seconds
            self.status.tokens_per_step = watcher.tokens_per_step
            self.status.overdue = self.rules.overdue
            self.publish("serving")

    def has_requests(self) -> bool:
        with contextlib.suppress(Failure):  # its container has gone
            return bool(draining.connections(self.slot))
        return False

    def record(self, reason: str, log: engine_log.Log) -> None:
        since, others = self.status.launched or time.time(), self.container.peers
        own, theirs = peers.together(
            [
                lambda: [ranks.vitals(since)],
                lambda: protocol.decode(
                    list[protocol.Vitals], peers.ask_all(others, "vitals", since, 4)
                ),
            ]
        )
        names = [os.uname().nodename, *map(peers.name, others)]
        self.status.failure = log.report(reason, dict(zip(names, own + theirs, strict=True)))
        self.status.restarts += 1
        print(self.status.failure, flush=True)
        self.publish("waiting", "after a failure")
        if self.rules.delay:  # with no delay, the next start removes them at once
            ranks.remove(self.slot, self.container.peers)


def _limits(slot: Slot) -> protocol.Limits:
    if limits := system.load(protocol.Limits, slot.limits):
        return limits
    raise Failure(f"{slot.limits} is missing. Run `pulumi up --refresh`.")
