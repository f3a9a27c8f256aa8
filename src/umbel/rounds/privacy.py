"""Keeps client selection from weakening an app's differential privacy, or its fairness."""

from umbel.errors import InputError
from umbel.flower.app.strategies import central_privacy, fairness_key, privacy_of
from umbel.rounds.options import RoundOptions
from umbel.rounds.tracker import RoundTracker


def check_options(strategy: object, options: RoundOptions, tracker: RoundTracker) -> None:
    """Refuse the options that would leak, and warn of those that weaken the app's guarantees."""
    biases = " and ".join(options.loop_flags)
    if biases and fairness_key(strategy):
        tracker.notify(
            f"QFedAvg is meant to be fair to all clients, but with {biases} the quick ones "
            "take part more often"
        )
    if not (privacy := privacy_of(strategy)):
        return
    refuse_leaking_selection(options.select, privacy, "--select {}")
    if options.over_select and getattr(central_privacy(strategy), "accountant", None):
        raise InputError(
            "the app's privacy accountant counts each client that is asked; leave out --over-select"
        )
    if options.clients_per_round:
        tracker.notify(
            "--clients-per-round changes the share of clients that is sampled, so work out the "
            "app's privacy budget for that share"
        )
    if biases:
        tracker.notify(
            f"with {biases}, clients do not take part at random, so the app's differential "
            "privacy cannot count on amplification by sampling"
        )


def refuse_leaking_selection(select: str, privacy: str | None, spelling: str) -> None:
    """Refuse to pick clients by their loss. `spelling` shows a policy, as "--select {}" does."""
    if privacy and select == "utility":
        raise InputError(
            f"the app uses differential privacy ({privacy}), and {spelling.format(select)} would "
            f"leak, since it picks clients by their loss; use {spelling.format('latency')}, "
            "or pick them at random"
        )
