"""Patches Flower once for a process, and leads the patches to the runner of the present run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Result

from umbel.errors import InputError
from umbel.flower.adapter import ServerAdapter
from umbel.flower.patches.aggregation.install import patch_aggregation
from umbel.flower.patches.aggregation.weighted_sums import patch_weighted_sums
from umbel.flower.patches.arrays import patch_array_conversions
from umbel.flower.patches.clipping import patch_clipping
from umbel.flower.patches.legacy_server import patch_legacy_server
from umbel.flower.patches.log_filter import patch_logging
from umbel.flower.patches.privacy import patch_local_dp_mods
from umbel.flower.patches.records import patch_record_methods
from umbel.flower.patches.spilled_arrays import patch_spilled_arrays
from umbel.flower.patches.strategy_start import patch_strategy_start
from umbel.flower.patches.waiting import patch_node_waits
from umbel.rounds.screening.screen import Screen
from umbel.rounds.tracker import RoundTracker


class Hooks(NamedTuple):
    """What the patched Flower calls."""

    start: Callable[..., Result]
    """Stands in for `Strategy.start`."""
    run_rounds: Callable[[ServerAdapter, int], None]
    on_round: Callable[[ArrayRecord], None]
    on_result: Callable[[ArrayRecord], None]
    wait_for_nodes: Callable[[int], None]
    tracker: RoundTracker
    screen: Screen | None


_present: list[Hooks] = []


def install_hooks(hooks: Hooks, *, verbose: bool) -> None:
    """Have Flower call these hooks from now on. All runs of a process screen, or none does.

    The patches themselves stay, since the app may have imported them by name.
    """
    if _present and bool(_present[0].screen) != bool(hooks.screen):
        raise InputError("to change --no-screening between runs with --debug, restart Python")
    is_patched, _present[:] = bool(_present), [hooks]
    if is_patched:
        return
    tracker: Any = _PresentHook("tracker")
    screen: Any = _PresentHook("screen") if hooks.screen else None
    on_round, on_result = _PresentHook("on_round"), _PresentHook("on_result")
    patch_strategy_start(_PresentHook("start"), on_result, _report_metrics)
    patch_legacy_server(_PresentHook("run_rounds"), tracker, screen, on_round, on_result)
    patch_weighted_sums()
    if screen:
        patch_aggregation(screen)
    patch_clipping()
    patch_array_conversions()
    patch_record_methods()
    patch_spilled_arrays()
    patch_local_dp_mods()
    patch_node_waits(_PresentHook("wait_for_nodes"))
    patch_logging(verbose=verbose)


def _report_metrics(source: str, metrics: object) -> None:
    _present[0].tracker.own_metrics.report(source, metrics)


class _PresentHook:
    """Stands for one field of whichever `Hooks` were installed last."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(_present[0], self._field)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # such as what `pickle` and `functools.wraps` look for
            raise AttributeError(name)
        return getattr(getattr(_present[0], self._field), name)
