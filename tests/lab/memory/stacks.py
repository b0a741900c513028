"""A stack on an in-memory host: the real providers and verbs, in the order Pulumi runs them.

As in Pulumi, a resource runs only if its inputs have changed, a failed one is not saved and ends
the run, and deletes come last. tests/e2e/test_ownership.py checks the same under the real engine.
"""

import contextlib
import dataclasses
import io
import os
import sys
from unittest import mock

from trtllm_deploy.node import protocol
from trtllm_deploy.node.protocol.errors import Absent, Failure
from trtllm_deploy.providers import base, claim, cleanup, drift, install
from trtllm_deploy.ssh import remote_node
from trtllm_deploy.ssh.ssh_config import Hop, Login

from . import requests
from .machine import archive

PORTS = {"": 8000, "chat": 10001, "code": 10002, "large": 10003}
SHARES = {"chat": 20 << 30, "code": 20 << 30}  # of the one GPU. The others take all of it


class Session(contextlib.AbstractContextManager):
    def __init__(self, host, user):
        self.host, self.user = host, user
        self.login = Login(host.name, Hop(host.name, host.address, 22, user), machine=host.name)

    def run(self, *argv, stdin="", seconds=30):
        done = self.host.run(*argv, stdin=stdin, user=self.user)
        assert "report this as a bug" not in done.stderr, done.stderr
        if done.returncode < 0:
            raise Absent("The connection closed.")
        return done

    def __exit__(self, *_):
        pass


class Stack:
    """`models` has each slot's environment."""

    def __init__(self, host, name, user="ada"):
        self.host, self.name = host, name
        self.session, self.version = Session(host, user), "1"
        self.models, self.state, self.said = {"": {}}, {}, ""

    def up(self, take_over="", *, killed_in=None):
        """`killed_in` is a verb. Pulumi dies once that has started, and the host carries on."""
        with self.running({protocol.TAKE_OVER: take_over}):
            self._declared, self._killed_in = set(), killed_in
            self._program()
            for name in [each for each in reversed(self.state) if each not in self._declared]:
                self._delete(name)

    def refresh(self):
        if "drift" in self.state:
            with self.running():
                provider, inputs, outputs = self.state["drift"]
                self.state["drift"] = provider, inputs, provider.read("id", outputs).outs

    def destroy(self):
        with self.running():
            for name in [each for each in self.state if each not in ("cleanup", "claim")]:
                del self.state[name]  # the parts are deleted with the host
            for name in reversed(list(self.state)):
                self._delete(name)

    def _program(self):
        new_id = self._dynamic("claim", claim.ClaimProvider())["id"]
        stored = self._cleanup("cleanup", "host", self.host.name, new_id)["claim"]
        self._claim, identity = protocol.decode(protocol.Claim, stored), stored.get("id")
        self._epoch = self._dynamic("drift", drift.DriftProvider(), claimId=identity)["serial"]
        request = dataclasses.asdict(protocol.Install(self._claim, self.host.name, True))
        inputs = {"request": request, "password": "", "version": self.version}
        self._dynamic("install", install.InstallProvider(), **inputs, epoch=self._epoch)
        places = [
            protocol.Place(name, [0], SHARES.get(name, 0), PORTS[name], name=name)
            for name in sorted(self.models)
        ]
        self._step("preflight", "assign", protocol.Assign(protocol.Assignment(places)))
        for name, env in self.models.items():
            slot = protocol.Slot(name)
            fields = {"slot": name, "gpus": [0], "memory_share": SHARES.get(name, 0)}
            container, activate = requests.model(
                self.host, port=PORTS[name], env=env, container=fields
            )
            self._step(f"stage-{name}", "stage", container)
            intent = protocol.digest(activate, container.id)
            serial = self._cleanup(slot.part, slot.part, "model", identity, intent)["serial"]
            flags = {"job": slot.job("activate"), "container": container.id, "after": serial}
            self._step(f"activate-{name}", "activate", activate, **flags)

    def _cleanup(self, name, part, owner, identity, intent=""):
        stored = {"stack": f"trtllm/{self.name}", "part": part, "owner": owner, "purge": False}
        stored["id"] = identity
        provider = cleanup.CleanupProvider()
        return self._dynamic(name, provider, claim=stored, rented=False, intent=intent)

    def _dynamic(self, name, provider, **given):
        inputs = {key: value for key, value in given.items() if value is not None}
        inputs["login"] = dataclasses.asdict(self.session.login)
        self._declared.add(name)
        if name not in self.state:
            made = provider.create(inputs)
            self.state[name] = provider, inputs, made.outs | {"id": made.id}
        elif self.state[name][1] != inputs:
            olds = self.state[name][2]
            self.state[name] = provider, inputs, provider.update("id", olds, inputs).outs
        return self.state[name][2]

    def _step(self, name, verb, request, **flags):
        inputs = (request, flags, self._epoch)
        self._declared.add(name)
        if name in self.state and self.state[name][1] == inputs:
            return self.state[name][2]
        remote_node.require_claim(self.session, self._claim)
        process = self.host.start(verb, request, user=self.session.user, **flags)
        if verb == self._killed_in:
            self.host.sleep(0.05)
            raise Failure("Pulumi was killed.")
        self.state[name] = None, inputs, process.result()
        return self.state[name][2]

    def _delete(self, name):
        provider, _, outputs = self.state[name]
        if provider:
            provider.delete("id", outputs)
        del self.state[name]

    @contextlib.contextmanager
    def running(self, env=()):
        """Raises Failure if the run fails. Its warnings go to `said`."""
        doubles = {"connect": lambda *_: self.session, "archive": lambda: archive(self.version)}
        doubles["share"] = doubles["connect"]
        with (
            mock.patch.multiple(remote_node, create=True, **doubles),
            mock.patch.dict(os.environ, env),
            mock.patch.object(sys, "tracebacklimit", 1000, create=True),  # providers set it
            contextlib.redirect_stderr(io.StringIO()) as warnings,
        ):
            try:
                yield
            except base.Failed as error:
                raise Failure(str(error)) from None
            finally:
                self.said = warnings.getvalue()
