"""Hosts that live in the test process: `node`'s real code, with no root, lab or waiting.

    def test_a_crash_is_restarted(host):  # the fixture is a fresh MemoryHost
        host.install()
        host.deploy()  # stage and activate; env={"ENGINE": "crashes"} makes a bad release
        host.docker.kill("trtllm-openai")
        host.sleep(30)  # on the fake clock
        assert host.verb("status")["slots"][""]["supervisor"]["restarts"] == 1

- Each host imports its own copy of `node`. In it, `Path("/etc/x")` is under a temporary folder
  (`host.path("/etc/x")`), and `subprocess`, `time`, `socket` and the like are doubles (stdlib.py).
  `host.module("serving.releases")` is that copy's module, to call or to monkeypatch.
- Only one thread runs at a time, and the clock moves only while all of them wait, so a test gives
  the same result every time. Nothing happens on a host between two of the test's calls.
- `host.verb(...)` runs a verb as a Command would, and raises Failure if it fails. `host.start(...)`
  returns at once, with a process whose `result()` waits.
- A command that no double knows fails the test. Add it to `host.programs`, or to the double.
- `host.steps` lists every program started and file changed. `host.fault(at, kind)` makes one of
  them fail, hang, or kill its process. There are also `host.disk_full` and `host.reboot()`.
- `world.host(name)` adds a host. They reach each other with `ssh`, at `host.address`.
- stacks.py has `up`, `refresh` and `destroy` for one such host, through the real providers.
"""

from .machine import MemoryHost, World

__all__ = ["MemoryHost", "World"]
