"""Stacks that a released version deployed, taken over by today's code."""

import contextlib
import operator
import shutil
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from lab import deployed, released
from lab.host import Host
from lab.monitoring import query
from lab.observe import CACHE, chat
from lab.system import wait_until
from lab.team import HELLO, KEY
from lab.user import BACKEND

EARLY, LATE = released.COMMITS
OLD_BACKEND = BACKEND.with_name("old-backend")
WEIGHTS = f"find {CACHE}/hub -path '*/blobs/*' -type f -printf '%i %p\\n' | sort"


def answers(lab, outputs, model, key=KEY):
    """The gateway's status, for a client that trusts only the CA in `outputs`."""
    trusted = ssl.create_default_context(cadata=outputs["caCertificate"])
    request = {"model": model, "messages": HELLO, "max_tokens": 4}
    with lab.network(), httpx.Client(verify=trusted, trust_env=False, timeout=60) as client:
        url, headers = f"{outputs['endpoint']}/chat/completions", {"Authorization": f"Bearer {key}"}
        return client.post(url, json=request, headers=headers).status_code


def upgrade(lab, old, *models):
    """`refresh`, then `up`. Each replica restarts once, and clients need to change nothing."""
    stack, outputs = old.stack, old.stack.outputs()
    starts = [len(host.starts()) for host in old.hosts]
    weights = [host.ssh(WEIGHTS).stdout for host in old.hosts]
    downloaded = lab.internet.uplink_bytes()
    assert "drifted" not in stack.refresh().output

    up = stack.up()

    assert "Nothing was removed" not in up.output
    assert [len(host.starts()) for host in old.hosts] == [2 * each for each in starts]
    assert all(weights) and [host.ssh(WEIGHTS).stdout for host in old.hosts] == weights
    kept = operator.itemgetter("endpoint", "caCertificate", "model")
    assert kept(stack.outputs()) == kept(outputs)
    assert [answers(lab, outputs, each) for each in models] == [200] * len(models)
    assert answers(lab, outputs, models[0], key="not-a-key-of-the-stack") == 401
    assert stack.up("--refresh").own_changes == {}
    return lab.internet.uplink_bytes() - downloaded


def destroys_both_formats(lab, old, *models):
    """Ends with a `destroy` that is the first thing that today's code does to a stack."""

    def serves():
        with contextlib.suppress(httpx.TransportError):
            return all(answers(lab, outputs, each) == 200 for each in models)

    outputs = old.stack.outputs()
    old.stack.destroy()
    assert [old.left_behind(host) for host in old.hosts] == [set()] * len(old.hosts)

    shutil.rmtree(BACKEND)
    OLD_BACKEND.rename(BACKEND)
    with ThreadPoolExecutor() as pool:
        list(pool.map(Host.rewind, old.hosts))
    wait_until(serves, "the release to serve again", 120)
    old.stack.destroy()
    assert [old.left_behind(host) for host in old.hosts] == [set()] * len(old.hosts)


@pytest.fixture
def deploy(lab):
    def with_release(version, name, key=None, **settings):
        old = deployed.begin(lab, name)
        released.configure(old.stack, version)
        old.stack.configure(**settings)
        if key:
            old.stack.secret("apiKey", key)
        with released.code(old.stack, version, old.hosts) as theirs:
            theirs.up()
            shutil.copytree(BACKEND, OLD_BACKEND)
            for host in old.hosts:
                host.save()
        return old

    return with_release


def test_a_pair_behind_caddy(lab, deploy):
    pair = deploy(EARLY, "spark", KEY, expose="lan", gateway={"tls": True})
    upgrade(lab, pair, "any")
    assert chat(pair.head, pair.port)
    holding_the_key = f"grep -rlsF -D skip {KEY} /etc /var/lib/trtllm-deploy"
    assert pair.head.ssh(holding_the_key, check=False).stdout == ""
    destroys_both_formats(lab, pair, "any")


def test_a_team_with_a_gateway_and_monitoring(lab, deploy):
    team = deploy(LATE, "team")
    head, peer = team.hosts
    wait_until(lambda: query(head, "up"), "Prometheus's first sample")
    before = time.time()
    assert upgrade(lab, team, "chat", "small") < 1_000_000
    assert query(head, f"up @ {before}")
    wait_until(lambda: query(head, "count(up == 1) == count(up)"), "every target to be up", 60)
    keys = peer.ssh("cat /home/$LOGIN/.ssh/authorized_keys").stdout
    assert "metrics-only" not in keys and "gateway-report" not in keys
    destroys_both_formats(lab, team, "chat", "small")
