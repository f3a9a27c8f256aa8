"""Keeps a node's profile up to date with what its calls and transfers measure."""

from functools import partial
from typing import Literal

from umbel.cluster.state.records import NodeProfile
from umbel.profiling.profile import Profile
from umbel.units import MB

_GAIN = 0.3  # the weight of a new call in the moving average
_MIN_TIMED_BYTES = 2 * MB  # a shorter transfer measures latency and buffers, not the rate


class OwnProfile:
    """This node's profile. Its calls update it, and its probes and replies report it."""

    def __init__(self, first: NodeProfile) -> None:
        self.current = first

    def record_training(self, call: Profile, examples: float | None) -> None:
        """Update the times, the load and the peak memory after a call that trained."""
        old = self.current
        average = partial(_moving_average, old.calls)
        self._update(
            calls=old.calls + 1,
            train_seconds=average(old.train_seconds, call.wall_seconds),
            first_train_seconds=old.first_train_seconds or call.wall_seconds,
            cpu_load=average(old.cpu_load, call.cpu_load),
            peak_ram_bytes=max(old.peak_ram_bytes or 0, call.peak_ram_bytes),
        )
        if examples and examples >= 1:
            self._update(example_seconds=average(old.example_seconds, call.wall_seconds / examples))

    def record_evaluation(self, call: Profile, examples: float | None) -> None:
        """Update the time for one example after a call that evaluated."""
        if examples and examples >= 1:
            old, seconds = self.current, call.wall_seconds / examples
            self._update(
                evaluations=old.evaluations + 1,
                evaluation_seconds=_moving_average(
                    old.evaluations, old.evaluation_seconds, seconds
                ),
            )

    def record_transfer(
        self, field: Literal["uplink_bps", "downlink_bps"], size_bytes: int, seconds: float
    ) -> None:
        """Keep the best rate seen, since a transfer often shares the leader's link with others."""
        if size_bytes >= _MIN_TIMED_BYTES and seconds:
            best = max(getattr(self.current, field) or 0, 8 * size_bytes / seconds)
            self._update(**{field: best})

    def _update(self, **fields: float) -> None:
        self.current = self.current.model_copy(update=fields)


def warmup_seconds(profile: NodeProfile) -> float | None:
    """How much longer a node's first training took than its later ones."""
    if profile.calls < 2 or not (profile.first_train_seconds and profile.train_seconds):
        return None
    return max(profile.first_train_seconds - profile.train_seconds, 0)


def _moving_average(earlier_calls: int, old: float | None, new: float) -> float:
    """The second call replaces the first, whose time includes loading the data."""
    return new if old is None or earlier_calls < 2 else old + _GAIN * (new - old)
