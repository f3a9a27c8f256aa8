"""Keeps what Umbel adds from weakening an app's differential privacy, or its fairness."""

from umbel.errors import InputError
from umbel.flower.app.strategies import central_privacy, fairness_key, privacy_of
from umbel.rounds.options import Rules
from umbel.rounds.tracker import RoundTracker


def check_rules(strategy: object, rules: Rules, tracker: RoundTracker) -> None:
    """Refuse the rules that would leak, and warn of those that change what may be claimed."""
    biases = " and ".join(rules.loop_flags)
    if biases and fairness_key(strategy):
        tracker.notify(
            f"QFedAvg is meant to be fair to all clients, but with {biases} the quick ones "
            "take part more often"
        )
    if not (privacy := privacy_of(strategy)):
        return
    refuse_leaking_selection(rules.select, privacy, "--select {}")
    if rules.over_select and getattr(central_privacy(strategy), "accountant", None):
        raise InputError(
            "the app's privacy accountant counts each client that is asked; leave out --over-select"
        )
    if biases:
        tracker.notify(
            f"with {biases}, clients do not take part at random, so the app's differential "
            "privacy cannot count on amplification by sampling"
        )


def refuse_leaking_selection(select: str, privacy: str | None, spelling: str) -> None:
    """`spelling` is how the user chooses a policy, with a place for its name."""
    if privacy and select == "utility":
        raise InputError(
            f"the app uses differential privacy ({privacy}), and {spelling.format(select)} would "
            f"leak, since it picks clients by their loss; use {spelling.format('latency')}, "
            "or pick them at random"
        )
