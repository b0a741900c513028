import pytest

from lab.front_door import front_door


@pytest.fixture
def team(tmp_path_factory):
    """A real HAProxy on loopback, in front of engines that echo."""
    with front_door(tmp_path_factory) as door:
        yield door
