"""Refuses the apps and the sizes with which buffering would be unsound, and says why."""

import math
from collections.abc import Sequence
from typing import NoReturn

from flwr.app import ArrayRecord

from umbel.errors import InputError
from umbel.flower.adapter import ServerAdapter
from umbel.flower.app.strategies import central_privacy, flower_classes, layers
from umbel.rounds.buffering.calls import Draft
from umbel.rounds.buffering.updates import carries, has_floats
from umbel.rounds.network import Network
from umbel.rounds.tracker import RoundTracker
from umbel.selection.stragglers import staleness_discount
from umbel.units import format_count

NOT_MODELS = (
    "the strategy takes the replies for something else than trained models, such as differences, "
    "so a stale one cannot be moved onto the present model"
)
_CLIENT_STEP = 1 / 2
"""How far a client is taken to move towards its own optimum in one call."""


def refuse(reason: str) -> NoReturn:
    """Raise the error for an app that cannot be buffered."""
    raise InputError(f"--buffer cannot be used: {reason}")


def check_server(adapter: ServerAdapter, grid: object, size: int, tracker: RoundTracker) -> None:
    """Refuse a server that cannot be buffered, before it sends anything. `grid` is Umbel's."""
    if adapter.is_secure:
        refuse(
            "secure aggregation hides each update in a sum over one fixed group of clients, so "
            "none can be discounted or be taken alone"
        )
    if wrapper := central_privacy(adapter.strategy):
        refuse(
            f"{type(wrapper).__name__} scales its noise, and its privacy is accounted, for a "
            "random sample of clients that all train on one model"
        )
    if adapter.custom_phase("train") or adapter.custom_phase("evaluate"):
        refuse("the app's own fit_round, evaluate_round or workflow waits for its replies itself")
    if adapter.grid is not grid:
        refuse(
            f"the app wraps its Grid in {type(adapter.grid).__name__}, which expects each send to "
            "wait for all of its replies"
        )
    for layer in layers(adapter.strategy):
        name = type(layer).__name__
        if "Xgb" in _ancestry(layer):
            refuse(f"{name} combines XGBoost's trees, and trees have no difference to discount")
        if size < (needed := _replies_needed(layer)):
            raise InputError(
                f"--buffer is {size}, but {name} needs {needed} replies in each round as the app "
                f"has set it up; give --buffer {needed} or more"
            )
    _warn_of_plain_mean(adapter.strategy, size, tracker)


def check_messages(drafts: Sequence[Draft], model: ArrayRecord) -> None:
    """Refuse a round's messages to train if their replies could not be discounted."""
    if not has_floats(model):
        refuse("the model has no arrays of floats in numpy's format, so no update has a difference")
    if len({draft.client for draft in drafts}) < len(drafts):
        refuse("the strategy sends a client several messages to train in one round")
    contents = {id(draft.content): draft.content for draft in drafts}
    if not all(carries(content, model) for content in contents.values()):
        refuse(
            "the strategy sends clients other weights than those of its model, so it is not known "
            "which model a stale update would belong to"
        )


def check_places(size: int, places: int, network: Network, tracker: RoundTracker) -> bool:
    """Refuse a buffer above the clients that train, and return whether it fits.

    While a cluster's nodes are still starting, the strategy may yet come to ask for enough.
    """
    if size <= places:
        return True
    text = f"--buffer is {size:,}, but the strategy trains only {format_count(places, 'client')}"
    online, clients = max(len(network.online()), 1), network.clients
    may_grow = network.clients_outlive_server and online < clients
    if not (may_grow and size <= min(clients, (places + 1) * clients / online)):
        raise InputError(f"{text} at once; lower --buffer, or raise --clients-per-round")
    tracker.notify(f"{text} while nodes are away, so rounds may have fewer updates", topic="places")
    return False


def check_momentum(strategy: object, size: int, places: int) -> None:
    """Refuse a momentum that, together with the mean staleness, would make the model oscillate.

    Momentum m at the learning rate r makes an update count r / (1 - m) times. With gradients that
    are s rounds late, that is stable only while it takes less than 1 / s of the way in a round.
    """
    if (staleness := places / size - 1) <= 0:
        return
    most = max(1, 1 / (_CLIENT_STEP * staleness * staleness_discount(staleness)))
    for layer in layers(strategy):
        if "FedAvgM" not in _ancestry(layer) or not (momentum := layer.server_momentum):
            continue
        if layer.server_learning_rate > (max_rate := most * (1 - momentum)) + 1e-9:
            refuse(
                f"stale updates push on after the model has moved, as momentum does, so with a "
                f"server_momentum of {momentum:g} and {size:,} of {places:,} clients in a round, "
                f"{type(layer).__name__} can diverge; lower the momentum, raise --buffer"
                + (f", or set server_learning_rate to {max_rate / 2:.2g}" if max_rate > 0 else "")
            )


def check_evaluation(drafts: Sequence[Draft]) -> None:
    """Refuse messages to evaluate that could not all be sent."""
    if len({draft.client for draft in drafts}) < len(drafts):
        refuse("the strategy sends a client several messages to evaluate in one round")


def _warn_of_plain_mean(strategy: object, size: int, tracker: RoundTracker) -> None:
    """Warn of a robust strategy that leaves out nothing among so few replies."""
    for layer in layers(strategy):
        ancestry, needed = _ancestry(layer), 0
        if "FedTrimmedAvg" in ancestry and layer.beta > 0:
            needed = math.ceil(round(1 / layer.beta, 6))
        elif "FedMedian" in ancestry:
            needed = 3
        if size < needed:
            tracker.notify(
                f"{type(layer).__name__} leaves out no outlier among fewer than {needed} replies, "
                f"so with --buffer {size} it is a plain mean"
            )


def _ancestry(strategy: object) -> str:
    return " ".join(flower_classes(strategy))


def _replies_needed(strategy: object) -> int:
    """The replies that Bulyan and Krum need to withstand f malicious clients."""
    ancestry, settings = _ancestry(strategy), getattr(strategy, "__dict__", {})
    malicious: int = settings.get("num_malicious_nodes", settings.get("num_malicious_clients", 0))
    if "Bulyan" in ancestry:
        return 4 * malicious + 3
    if "Krum" in ancestry:
        kept: int = settings.get("num_nodes_to_select", settings.get("num_clients_to_keep", 0))
        return max(2 * malicious + 3 if malicious else 1, kept + malicious)
    return 1
