import pytest

from umbel.batched.training import trainers
from umbel.simulation.pool.worker.batch_rendezvous import BatchRendezvous


@pytest.fixture
def worker():
    """Has `fit` run as it does in a simulation."""
    before = list(trainers)
    yield BatchRendezvous(enabled=True)
    trainers[:] = before
