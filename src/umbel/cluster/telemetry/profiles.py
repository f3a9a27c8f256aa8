"""Keeps a node's profile up to date with what its calls measure."""

from functools import partial

from umbel.cluster.state.records import NodeProfile
from umbel.profiling.profile import Profile

_GAIN = 0.3  # the weight of a new call in the time by which clients are selected
_STEADY_GAIN = 0.04  # and in a fleet's figures, which so span about 50 calls


class OwnProfile:
    """This node's profile. Its calls update it, and its probes and replies report it."""

    def __init__(self, first: NodeProfile) -> None:
        self.current = first

    def record_training(self, call: Profile, examples: float | None) -> None:
        """Update the times, the load and the peak memory after a call that trained."""
        old = self.current
        average = partial(_moving_average, _STEADY_GAIN, old.calls)
        self._update(
            calls=old.calls + 1,
            train_seconds=_moving_average(_GAIN, old.calls, old.train_seconds, call.wall_seconds),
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
                    _STEADY_GAIN, old.evaluations, old.evaluation_seconds, seconds
                ),
            )

    def _update(self, **fields: float) -> None:
        self.current = self.current.model_copy(update=fields)


def warmup_seconds(profile: NodeProfile) -> float | None:
    """How much longer a node's first training took than its later ones."""
    if profile.calls < 2 or not (profile.first_train_seconds and profile.train_seconds):
        return None
    return max(profile.first_train_seconds - profile.train_seconds, 0)


def _moving_average(gain: float, earlier_calls: int, old: float | None, new: float) -> float:
    """The mean of the calls, or of the later ones of many. The first includes loading the data."""
    if old is None or earlier_calls < 2:
        return new
    return old + max(1 / earlier_calls, gain) * (new - old)
