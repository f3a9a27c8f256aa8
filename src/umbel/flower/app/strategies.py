"""Inspects a strategy's classes and settings, on either of Flower's APIs."""

import sys
from collections.abc import Iterator
from typing import Any

from flwr.serverapp.strategy import QFedAvg

from umbel.flower.patches.privacy import is_privacy_wrapper, local_dp_mods_made

LEGACY_WEIGHT_KEY = "num_examples"

_AGGREGATE_METHODS = ("aggregate_train", "aggregate_fit")


def layers(strategy: Any) -> Iterator[Any]:
    """Yield a strategy and every strategy that it wraps, whichever attribute holds them."""
    found = [strategy]
    for layer in found:
        yield layer
        for inner in list(getattr(layer, "__dict__", {}).values()):
            is_strategy = any(hasattr(type(inner), method) for method in _AGGREGATE_METHODS)
            if is_strategy and not any(inner is other for other in found):
                found.append(inner)


def flower_classes(strategy: object) -> list[str]:
    """Return the names of Flower's classes that a strategy is an instance of, on either API."""
    return [kind.__name__ for kind in type(strategy).__mro__ if kind.__module__.startswith("flwr.")]


def set_train_count(strategy: object, count: int) -> None:
    """Change a strategy's own settings so that it trains `count` clients in each round."""
    settings = {"fraction_train": 1e-12, "min_train_nodes": count, "num_sampled_clients": count}
    settings |= {"fraction_fit": 1e-12, "min_fit_clients": count}
    for layer in layers(strategy):
        for name in settings.keys() & getattr(layer, "__dict__", {}).keys():
            setattr(layer, name, settings[name])


def has_stock_methods(strategy: object, *methods: str) -> bool:
    """Whether these methods are Flower's own, in a strategy and in all that it wraps."""
    found = [getattr(layer, name, None) for layer in layers(strategy) for name in methods]
    return any(found) and all(
        str(getattr(m, "__module__", "")).startswith("flwr.") for m in found if m
    )


def weight_key(strategy: object) -> str:
    """Return the name of the metric by which a strategy weights the replies."""
    keys = (getattr(layer, "weighted_by_key", None) for layer in layers(strategy))
    usual = "num-examples" if hasattr(strategy, "aggregate_train") else LEGACY_WEIGHT_KEY
    return next((key for key in keys if isinstance(key, str)), usual)


def min_nodes(strategy: object, phase: str) -> int:
    """Return how many nodes a strategy waits for before a phase, "train" or "evaluate"."""
    is_legacy = hasattr(strategy, "aggregate_fit")
    phase = "fit" if is_legacy and phase == "train" else phase
    nodes = "clients" if is_legacy else "nodes"
    names = (f"min_available_{nodes}", f"min_{phase}_{nodes}")
    active = (s for s in layers(strategy) if getattr(s, f"fraction_{phase}", None))
    counts = (getattr(layer, name, None) for layer in active for name in names)
    return max((count for count in counts if isinstance(count, int)), default=0)


def fairness_key(strategy: object) -> str | None:
    """Return the name of the loss metric by which QFedAvg weights replies, or None without it."""
    return next((s.train_loss_key for s in layers(strategy) if isinstance(s, QFedAvg)), None)


def central_privacy(strategy: object) -> Any | None:
    """Return the wrapper that adds noise on the server, if the strategy has one."""
    return next((layer for layer in layers(strategy) if is_privacy_wrapper(type(layer))), None)


def privacy_of(strategy: object) -> str | None:
    """Return the name of what gives the app differential privacy, or None if nothing is seen."""
    if wrapper := central_privacy(strategy):
        return type(wrapper).__name__
    return min(local_dp_mods_made, default="Opacus" if "opacus" in sys.modules else None)
