"""Refuses `--compress` for the strategies that it would break."""

from typing import NoReturn

from umbel.errors import InputError
from umbel.flower.app.strategies import central_privacy, flower_classes, layers
from umbel.flower.codec.compression.scheme import CompressionScheme
from umbel.rounds.tracker import RoundTracker

SECURE_AGGREGATION = (
    "the app uses secure aggregation, whose masks cancel only if every bit of every update arrives"
)
NOT_FLOATS = "the model is not made of arrays of floats, as XGBoost's trees are not"

# By name, since both of Flower's APIs have them, and not every version has all.
_TREES = {"FedXgbBagging", "FedXgbCyclic", "FedXgbNnAvg"}
_BY_COORDINATE = {"FedMedian", "FedTrimmedAvg", "Bulyan"}


def refuse_compression(reason: str) -> NoReturn:
    """Raise for an app that no scheme suits."""
    raise InputError(f"{reason}, so --compress cannot apply; leave it out")


def check_compression(strategy: object, scheme: CompressionScheme, tracker: RoundTracker) -> None:
    """Raise if a strategy, or one that it wraps, cannot work with this scheme."""
    names = {name for layer in layers(strategy) for name in flower_classes(layer)}
    if names & _TREES:
        refuse_compression(NOT_FLOATS)
    if not scheme.is_sparse:
        return
    instead = "use --compress 4bit or 8bit"
    if robust := names & _BY_COORDINATE:
        raise InputError(
            f"{min(robust)} drops the extremes of each weight, and with --compress {scheme} those "
            f"are the few clients that have sent it, so the model would hardly move; {instead}"
        )
    if "QFedAvg" in names:
        tracker.notify(
            f"QFedAvg shortens its steps by the norms of the updates, which --compress {scheme} "
            f"makes larger, so it needs more rounds; to avoid that, {instead}"
        )
    if wrapper := central_privacy(strategy):
        carried = f"with --compress {scheme}, a client's update reaches into its later rounds"
        if getattr(wrapper, "accountant", None):
            raise InputError(f"{carried}, which the privacy accountant does not count; {instead}")
        tracker.notify(
            f"{carried}, so the app's differential privacy cannot count on amplification "
            "by sampling"
        )
