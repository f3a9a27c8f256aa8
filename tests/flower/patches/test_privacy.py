import sys

import pytest
from flwr.client.mod import LocalDpMod as LegacyLocalDpMod
from flwr.clientapp.mod import LocalDpMod
from flwr.server import strategy as legacy_strategies
from flwr.serverapp import strategy as strategies

from umbel.flower.patches import privacy


@pytest.mark.parametrize("package", [strategies, legacy_strategies], ids=["message", "legacy"])
def test_privacy_wrappers_are_exactly_the_strategies_that_take_a_noise_multiplier(package):
    kinds = [getattr(package, name) for name in package.__all__]
    kinds = [
        kind for kind in kinds if isinstance(kind, type) and hasattr(kind.__init__, "__code__")
    ]
    noisy = {kind for kind in kinds if "noise_multiplier" in kind.__init__.__code__.co_varnames}
    assert set(filter(privacy.is_privacy_wrapper, kinds)) == noisy != set()


@pytest.mark.parametrize(
    "make",
    [
        lambda: LocalDpMod(1, 1, 1, 0.1),
        lambda: LegacyLocalDpMod(1, 1, 1, 0.1),
        lambda: strategies.DifferentialPrivacyServerSideFixedClipping(strategies.FedAvg(), 1, 1, 2),
        lambda: legacy_strategies.DifferentialPrivacyClientSideFixedClipping(
            legacy_strategies.FedAvg(), 1, 1, 2
        ),
    ],
    ids=["mod", "legacy mod", "wrapper", "legacy wrapper"],
)
def test_making_one_of_flowers_privacy_classes_is_noticed(monkeypatch, make):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    for kind in (*privacy._LOCAL_DP_MODS, *privacy._ALL_WRAPPERS):
        monkeypatch.setattr(kind, "__init__", kind.__init__)
    uses = []
    privacy.patch_privacy_classes(lambda: uses.append("used"))
    make()
    assert uses
