"""How a node's profile follows what it measures."""

from functools import partial

from umbel.cluster.state.records import NodeProfile
from umbel.profiling import profile as calls
from umbel.units import MB

_GAIN = 0.3  # the weight of a new call against all earlier ones
_MIN_TIMED_BYTES = 2 * MB  # a shorter transfer measures latency and buffers, not the rate


def after_training(
    profile: NodeProfile, call: calls.Profile, examples: float | None
) -> NodeProfile:
    """Take in a call that trained."""
    blend = partial(_blend, profile.calls)
    changes = {
        "calls": profile.calls + 1,
        "train_seconds": blend(profile.train_seconds, call.wall_seconds),
        "first_train_seconds": profile.first_train_seconds or call.wall_seconds,
        "cpu_load": blend(profile.cpu_load, call.cpu_load),
        "peak_ram_bytes": max(profile.peak_ram_bytes or 0, call.peak_ram_bytes),
    }
    if examples and examples >= 1:
        changes["example_seconds"] = blend(profile.example_seconds, call.wall_seconds / examples)
    return profile.model_copy(update=changes)


def after_evaluating(
    profile: NodeProfile, call: calls.Profile, examples: float | None
) -> NodeProfile:
    """Take in a call that evaluated."""
    if not examples or examples < 1:
        return profile
    seconds = _blend(profile.evaluations, profile.evaluation_seconds, call.wall_seconds / examples)
    return profile.model_copy(
        update={"evaluations": profile.evaluations + 1, "evaluation_seconds": seconds}
    )


def warmup_seconds(profile: NodeProfile) -> float | None:
    """How much longer the first training took than the later ones."""
    if profile.calls < 2 or not (profile.first_train_seconds and profile.train_seconds):
        return None
    return max(profile.first_train_seconds - profile.train_seconds, 0)


def _blend(earlier_calls: int, old: float | None, new: float) -> float:
    """The first call is forgotten once there is a second, since it loads the data."""
    return new if old is None or earlier_calls < 2 else old + _GAIN * (new - old)


def after_transfer(
    profile: NodeProfile, field: str, size_bytes: int, seconds: float
) -> NodeProfile:
    """Keep the best rate, since a transfer often shares the aggregator's link with others."""
    if size_bytes < _MIN_TIMED_BYTES or not seconds:
        return profile
    return profile.model_copy(
        update={field: max(getattr(profile, field) or 0, 8 * size_bytes / seconds)}
    )
