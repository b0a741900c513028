"""Fixtures for the tests that need lab hosts.

Such tests make up journeys. A journey boots its hosts once, and its tests run in order, each going
on from what the last one left. It passes alone, and beside any other.
"""

import functools
import os
import signal

import pytest

from lab import deployed, spec
from lab.core import Lab, exclusive
from lab.prepare import obstacle, prepare

# Each journey's files, in their order. Those that wait the most come first, while the other tests
# can use the processor. The shortest come last, so that the workers end together.
JOURNEYS = [
    ["recovery", "monitoring_in_lab"],
    ["interrupted"],
    ["access"],
    ["install"],
    ["first_up", "hosts_as_found"],
    ["team", "on_demand_in_lab"],
    ["spark", "changes"],
    ["endpoint", "ownership"],
    ["upgrade", "released_state"],
    ["topology"],
    ["models"],
    ["fabric"],
    ["h100"],
    ["agents"],
    ["gpt_oss"],
]
JOURNEY_OF = {f"test_{name}": journey[0] for journey in JOURNEYS for name in journey}


def pytest_configure(config):
    # A background job inherits an ignored SIGINT. Pulumi would then wait 5 s in each operation.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "lab: needs lab hosts, and so Linux and root")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Puts the journeys first. A worker takes a whole journey, or a whole file of other tests."""
    places = dict.fromkeys(items, len(JOURNEY_OF))
    for item in items:
        group = item.path.stem
        if "lab" in item.fixturenames:
            if group not in JOURNEY_OF:
                raise pytest.UsageError(f"Add {item.path.name} to a journey in tests/conftest.py")
            item.add_marker("lab")
            places[item], group = list(JOURNEY_OF).index(group), JOURNEY_OF[group]
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=places.get)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Adds the end of our units' logs to a failure, since the hosts will be gone."""
    report = yield
    if report.failed and "lab" in item.fixturenames and Lab().is_up:
        for host in (each for each in Lab().hosts if each.running):
            log = host.ssh("journalctl --unit 'trtllm*' --lines 60", check=False).stdout
            report.sections.append((f"Journal of {host.name}", log))
    return report


@pytest.fixture(scope="session")
def lab_builds():
    """The lab's programs and images, which some tests run with no lab host."""
    if reason := obstacle():
        if os.environ.get("CI"):
            pytest.fail(f"CI must run the end-to-end tests, but {reason}")
        pytest.skip(reason)
    prepare()


@pytest.fixture(scope="session")
def lab(lab_builds):
    """This checkout's lab, with whatever the last journey left in it: begin with `lab.boot(...)`.

    With LAB_KEEP=1 it stays up afterwards, to be looked at with scripts/lab.
    """
    with exclusive():
        lab = Lab(lean=True)
        lab.down()
        yield lab
        if not os.environ.get("LAB_KEEP"):
            lab.down()


@pytest.fixture(scope="session")
def begun(lab):
    return functools.cache(lambda _journey, start, *arguments: start(lab, *arguments))


@pytest.fixture
def journey(request, lab, begun):
    """`journey(start, ...)` calls `start(lab, ...)` once in a journey. Faults end with a test."""
    with deployed.mended(lab):
        yield functools.partial(begun, JOURNEY_OF[request.path.stem])


@pytest.fixture
def new_spark(journey):
    """The shipped stack, on a pair that began with no image or weights, and has sudo passwords."""
    return journey(_with_passwords)


def _with_passwords(lab):
    head = spec.spark("spark-a", sudo_password="one", docker_group=True, containerd_store=True)
    pair = deployed.begin(lab, "spark", head, spec.spark("spark-b", sudo_password="two"))
    pair.stack.secret("sudoPassword", "one")
    pair.stack.secret("sudoPassword-spark-b", "two")
    return pair


@pytest.fixture
def spark(journey):
    """The shipped stack, on a pair that began the journey by deploying it."""
    return journey(deployed.serve, "spark")


@pytest.fixture
def chat_pair(journey):
    """The same for the chat example."""
    return journey(deployed.serve, "chat")


@pytest.fixture
def h100(journey):
    """The same for the h100 stack."""
    return journey(deployed.serve, "h100")


@pytest.fixture
def team_pair(journey):
    """The team example, on a pair that began with no image or weights."""
    return journey(deployed.begin, "team")
