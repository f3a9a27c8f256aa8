"""What can be told about a strategy by looking at it, on either of Flower's APIs."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from typing import Any

from flwr.client.mod import LocalDpMod as LegacyLocalDpMod
from flwr.clientapp.mod import LocalDpMod
from flwr.server import strategy as legacy_strategies
from flwr.serverapp.strategy import QFedAvg
from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase

LEGACY_WEIGHT_KEY = "num_examples"

_WRAPPERS = (DifferentialPrivacyAdaptiveBase, DifferentialPrivacyFixedClippingBase)
_ALL_WRAPPERS = _WRAPPERS + tuple(
    kind
    for name, kind in vars(legacy_strategies).items()
    if name.startswith(("DifferentialPrivacy", "DPFedAvg"))
)
_METHODS = ("aggregate_train", "aggregate_fit")

_local_mods: set[str] = set()


def layers(strategy: Any) -> Iterator[Any]:
    """A strategy, and those that it wraps, under whatever name."""
    found = [strategy]
    for layer in found:
        yield layer
        for inner in list(getattr(layer, "__dict__", {}).values()):
            is_strategy = any(hasattr(type(inner), method) for method in _METHODS)
            if is_strategy and not any(inner is other for other in found):
                found.append(inner)


def train_with(strategy: object, count: int) -> None:
    """Set a strategy to train this many clients a round, as its user would."""
    settings = {"fraction_train": 1e-12, "min_train_nodes": count, "num_sampled_clients": count}
    for layer in layers(strategy):
        for name in settings.keys() & getattr(layer, "__dict__", {}).keys():
            setattr(layer, name, settings[name])


def runs_only_flowers(strategy: object, *methods: str) -> bool:
    """Whether these methods are Flower's own, in a strategy and in all that it wraps."""
    found = [getattr(layer, name, None) for layer in layers(strategy) for name in methods]
    return any(found) and all(
        str(getattr(m, "__module__", "")).startswith("flwr.") for m in found if m
    )


def is_privacy_wrapper(kind: type) -> bool:
    """Whether it is one of Flower's wrappers that add noise on the server, on either API."""
    return issubclass(kind, _ALL_WRAPPERS)


def weight_key(strategy: object) -> str:
    """The metric by which replies are weighed."""
    keys = (getattr(layer, "weighted_by_key", None) for layer in layers(strategy))
    usual = "num-examples" if hasattr(strategy, "aggregate_train") else LEGACY_WEIGHT_KEY
    return next((key for key in keys if isinstance(key, str)), usual)


def min_nodes(strategy: object, phase: str) -> int:
    """How many nodes Flower's strategies wait for before they "train" or "evaluate"."""
    names = ("min_available_nodes", f"min_{phase}_nodes")
    active = (s for s in layers(strategy) if getattr(s, f"fraction_{phase}", None))
    counts = (getattr(layer, name, None) for layer in active for name in names)
    return max((count for count in counts if isinstance(count, int)), default=0)


def fairness_key(strategy: object) -> str | None:
    """The metric by which QFedAvg weighs replies, if it is in use."""
    return next((s.train_loss_key for s in layers(strategy) if isinstance(s, QFedAvg)), None)


def watch_for_local_privacy() -> None:
    """Note it when the app makes a local DP mod, which it may then hide in any closure."""
    _before_each((LocalDpMod, LegacyLocalDpMod), lambda: _local_mods.add("LocalDpMod"))


def watch_for_noise(hear: Callable[[], object]) -> None:
    """Call `hear` whenever the app makes one of Flower's parts for privacy, or imports Opacus."""
    sys.meta_path.insert(0, _OpacusWatch(hear))
    _before_each((LocalDpMod, LegacyLocalDpMod, *_ALL_WRAPPERS), hear)


class _OpacusWatch(MetaPathFinder):
    def __init__(self, hear: Callable[[], object]) -> None:
        self._hear = hear

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name == "opacus" and PathFinder.find_spec(name):
            self._hear()


def _before_each(kinds: Iterable[Any], hear: Callable[[], object]) -> None:
    for kind in kinds:

        @functools.wraps(kind.__init__)
        def note(self: Any, *args: Any, _init: Any = kind.__init__, **kwargs: Any) -> None:
            hear()
            _init(self, *args, **kwargs)

        kind.__init__ = note


def central_privacy(strategy: object) -> Any | None:
    """The wrapper that adds noise on the server, if there is one."""
    return next((layer for layer in layers(strategy) if isinstance(layer, _WRAPPERS)), None)


def privacy_of(strategy: object) -> str | None:
    """The name of what gives the app differential privacy, if that can be seen."""
    if wrapper := central_privacy(strategy):
        return type(wrapper).__name__
    return min(_local_mods, default="Opacus" if "opacus" in sys.modules else None)
