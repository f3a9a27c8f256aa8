"""What can be told about a strategy by looking at it, on either of Flower's APIs."""

import enum
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from flwr.client.mod import LocalDpMod as LegacyLocalDpMod
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp.strategy import QFedAvg
from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase

_WRAPPERS = (DifferentialPrivacyAdaptiveBase, DifferentialPrivacyFixedClippingBase)
_FLOWERS_AVERAGES = {"aggregate_arrayrecords", "aggregate_inplace", "aggregate"}
_MOST_WRAPPERS = 16

_local_mods: set[str] = set()


class Averaging(enum.Enum):
    """Whose code combines the replies, and so whether they must all have one shape."""

    FLOWERS = enum.auto()
    FLOWERS_AFTER_OWN = enum.auto()
    """The app's code calls Flower's, and may have changed the replies first."""
    OWN = enum.auto()


def layers(strategy: Any) -> Iterator[Any]:
    """A strategy, and those that it wraps."""
    for _ in range(_MOST_WRAPPERS):
        yield strategy
        if (strategy := getattr(strategy, "strategy", None)) is None:
            return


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
            code = getattr(inspect.unwrap(vars(kind)[method]), "__code__", None)
            if not code or not {method, *_FLOWERS_AVERAGES} & set(code.co_names):
                return Averaging.OWN
            averaging = Averaging.FLOWERS_AFTER_OWN
    return averaging


def weight_key(strategy: object) -> str:
    """The metric by which replies are weighed."""
    keys = (getattr(layer, "weighted_by_key", None) for layer in layers(strategy))
    return next((key for key in keys if isinstance(key, str)), "num-examples")


def fairness_key(strategy: object) -> str | None:
    """The metric by which QFedAvg weighs replies, if it is in use."""
    return next((s.train_loss_key for s in layers(strategy) if isinstance(s, QFedAvg)), None)


def watch_for_local_privacy() -> None:
    """Note it when the app makes a local DP mod, which it may then hide in any closure."""
    for mod in (LocalDpMod, LegacyLocalDpMod):

        @functools.wraps(mod.__init__)
        def note(self: Any, *args: Any, _init: Any = mod.__init__, **kwargs: Any) -> None:
            _local_mods.add("LocalDpMod")
            _init(self, *args, **kwargs)

        mod.__init__ = note  # type: ignore[method-assign]


def central_privacy(strategy: object) -> Any | None:
    """The wrapper that adds noise on the server, if there is one."""
    return next((layer for layer in layers(strategy) if isinstance(layer, _WRAPPERS)), None)


def privacy_of(strategy: object) -> str | None:
    """The name of what gives the app differential privacy, if that can be seen."""
    if wrapper := central_privacy(strategy):
        return type(wrapper).__name__
    return min(_local_mods, default="Opacus" if "opacus" in sys.modules else None)
