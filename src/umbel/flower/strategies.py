"""What can be told about a strategy by looking at it, on either of Flower's APIs."""

import ast
import enum
import functools
import inspect
import re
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

_WRAPPERS = (DifferentialPrivacyAdaptiveBase, DifferentialPrivacyFixedClippingBase)
_LEGACY_WRAPPERS = ("DifferentialPrivacy", "DPFedAvg")
_METHODS = ("aggregate_train", "aggregate_fit")
_AVERAGES = {*_METHODS, "aggregate_arrayrecords", "aggregate_inplace", "aggregate"}
_BUILDERS = {"Array", "ArrayRecord", "Message", "FitRes", "ndarrays_to_parameters"}
_REPLACES = re.compile(r"\.(content|parameters)\b")

_local_mods: set[str] = set()


class Averaging(enum.Enum):
    """Whose code combines the replies, and so whether they must all have one shape."""

    FLOWERS = enum.auto()
    FLOWERS_AFTER_OWN = enum.auto()
    """The app's code calls Flower's, and may have changed the replies first."""
    OWN = enum.auto()
    """The app's code averages, or builds new replies before Flower's does."""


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


def averaging_of(strategy: object) -> Averaging:
    """Follow `aggregate_train`, or the legacy `aggregate_fit`, as far as it hands on."""
    method = "aggregate_train" if hasattr(strategy, "aggregate_train") else "aggregate_fit"
    averaging = Averaging.FLOWERS
    for layer in layers(strategy):
        for kind in (kind for kind in type(layer).__mro__ if method in vars(kind)):
            if kind.__module__.startswith("flwr."):
                if "Xgb" in kind.__name__:  # trees grow
                    return Averaging.OWN
                break
            if not _hands_replies_on(vars(kind)[method]):
                return Averaging.OWN
            averaging = Averaging.FLOWERS_AFTER_OWN
    return averaging


def _hands_replies_on(method: Any) -> bool:
    """Whether it calls Flower's averaging, and has not built or replaced any arrays by then."""
    try:
        tree = ast.parse(f"if True:\n{inspect.getsource(method)}")
    except (OSError, TypeError, SyntaxError):
        return False
    steps: list[tuple[int, bool]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            if name in _AVERAGES | _BUILDERS:
                steps.append((node.lineno, name in _AVERAGES))
        elif isinstance(node, ast.Assign) and _REPLACES.search(ast.unparse(node.targets[0])):
            steps.append((node.lineno, False))
    return min(steps, default=(0, False))[1]


def weight_key(strategy: object) -> str:
    """The metric by which replies are weighed."""
    keys = (getattr(layer, "weighted_by_key", None) for layer in layers(strategy))
    usual = "num-examples" if hasattr(strategy, "aggregate_train") else "num_examples"
    return next((key for key in keys if isinstance(key, str)), usual)


def least_nodes(strategy: object, phase: str) -> int:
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
    legacy = [v for name, v in vars(legacy_strategies).items() if name.startswith(_LEGACY_WRAPPERS)]
    _before_each((LocalDpMod, LegacyLocalDpMod, *_WRAPPERS, *legacy), hear)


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
