import sys

import pytest

from tests.rounds.bench import Bench
from umbel.flower.patches.aggregation.install import guarded_names, patch_aggregation
from umbel.flower.patches.clipping import patch_clipping
from umbel.flower.patches.versions import differential_privacy


@pytest.fixture
def bench(monkeypatch):
    """A run's screening, with Flower changed for this test alone."""
    modules = [module for name, module in sys.modules.items() if ".strategy" in name]
    for owner, name, _ in guarded_names():
        for holder in (holder for holder in (owner, *modules) if name in vars(holder)):
            monkeypatch.setattr(holder, name, vars(holder)[name])
    monkeypatch.setattr(differential_privacy, "get_norm", differential_privacy.get_norm)
    patch_aggregation((bench := Bench()).screen)
    patch_clipping()
    return bench
