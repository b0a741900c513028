"""Fixtures for the tests that need the lab."""

import os
from collections.abc import Iterator

import pytest

from lab.core import Lab, exclusive
from lab.prepare import obstacle
from lab.stack import Stack


@pytest.fixture(scope="session")
def lab() -> Iterator[Lab]:
    """The machine's one lab, with no hosts until `lab.boot(...)` or `lab.up(...)`.

    With LAB_KEEP=1 it stays up afterwards, to be looked at with scripts/lab.
    """
    if reason := obstacle():
        if os.environ.get("CI"):
            pytest.fail(f"CI must run the end-to-end tests, but {reason}")
        pytest.skip(reason)
    with exclusive():
        lab = Lab()
        yield lab
        if not os.environ.get("LAB_KEEP"):
            lab.down()


@pytest.fixture(scope="module")
def spark(lab: Lab) -> Stack:
    """The shipped stack, not yet deployed, on a fresh pair that a module's tests share."""
    return lab.up("spark")


@pytest.fixture(scope="module")
def h100(lab: Lab) -> Stack:
    """The shipped stack, not yet deployed, on a fresh host that a module's tests share."""
    return lab.up("h100")
