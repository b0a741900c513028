"""Fixtures for the tests that need lab hosts.

Each file of such tests is a journey: it boots its hosts once, and its tests run in order, each
going on from what the last one left. A journey passes alone, and beside any other.
"""

import functools
import os

import pytest

from lab import deployed, saved
from lab.core import Lab, exclusive
from lab.prepare import obstacle, prepare

LONGEST = """upgrade recovery topology on_demand_in_lab team changes install models spark
monitoring_in_lab interrupted endpoint fabric h100 first_up access"""


def pytest_configure(config):
    config.addinivalue_line("markers", "lab: needs lab hosts, and so Linux and root")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Puts the journeys first, the longest at the front, so that the workers end together."""
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker("lab")
    places = {f"test_{name}": place for place, name in enumerate(LONGEST.split())}
    items.sort(key=lambda item: ("lab" not in item.fixturenames, places.get(item.path.stem, 99)))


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
    """This checkout's lab, with whatever the last test left in it: begin with `lab.boot(...)`.

    With LAB_KEEP=1 it stays up afterwards, to be looked at with scripts/lab.
    """
    with exclusive(), saved.in_use():
        lab = Lab()
        lab.down()
        yield lab
        if not os.environ.get("LAB_KEEP"):
            lab.down()


@pytest.fixture(scope="module")
def journey(lab):
    """Boots a journey's hosts with `start(lab, name)` when its first test asks for them."""
    return functools.cache(lambda start, name: start(lab, name))


@pytest.fixture
def new_spark(lab, journey):
    """The shipped stack on a pair that began the journey with no image or weights."""
    with deployed.mended(lab):
        yield journey(deployed.begin, "spark")


@pytest.fixture
def spark(lab, journey):
    """The shipped stack on a pair that began the journey serving it."""
    with deployed.mended(lab):
        yield journey(deployed.fresh, "spark")


@pytest.fixture
def h100(lab, journey):
    """The shipped stack on a host that began the journey serving it."""
    with deployed.mended(lab):
        yield journey(deployed.fresh, "h100")
