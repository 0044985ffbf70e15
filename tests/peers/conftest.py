import pytest

from potluck.bench.harness.processes import children, free_addresses
from potluck.bench.peers.sites import write_roster


@pytest.fixture
def start():
    """Starts a child process that is killed, by its id, when the test ends."""
    with children() as start:
        yield start


@pytest.fixture
def make_sites(tmp_path):
    return lambda count, topology="ring": write_roster(tmp_path, free_addresses(count), topology)
