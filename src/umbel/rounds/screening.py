"""Finds the replies that would poison the model, or end the run, if they were aggregated."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict

from umbel.flower.arrays import Facts, arrays_in, values_of
from umbel.flower.client import Fault, in_place_of
from umbel.flower.identity import client_of
from umbel.flower.legacy import Sieve, refusal_in
from umbel.flower.replies import metrics_in
from umbel.flower.spill import examine
from umbel.flower.strategies import Averaging, averaging_of, fairness_key, weight_key
from umbel.rounds.tracker import RoundTracker

_Shapes = frozenset[tuple[str, tuple[int, ...] | None]]
_Examined = dict[str, dict[str, Facts]]

_QUORUM = 3  # so many clients that change a model's shape alike, for the app's own code, mean to


class Screen:
    """Screens the replies for one strategy.

    Shapes count only where Flower's code will average the replies. They are held against the model
    that was sent, unless the app's replies are plainly something else; then against each other.
    Types never count, since averaging turns integer buffers into floats.
    """

    def __init__(self, strategy: object) -> None:
        self._mirrors = False  # whether replies have been seen to have the shapes that were sent
        self._averaging = averaging_of(strategy)
        self._weight_key = weight_key(strategy)
        self._fairness_key = fairness_key(strategy)

    def faults(
        self, messages: Sequence[Message], replies: Sequence[Message], *, is_training: bool
    ) -> dict[int, Fault]:
        """The fault of each reply that has one, by its index."""
        sent = {message.metadata.dst_node_id: message.content for message in messages}
        pairs = {
            index: (reply.content, sent.get(reply.metadata.src_node_id, RecordDict()))
            for index, reply in enumerate(replies)
            if reply.has_content() and refusal_in(reply.content) is None
        }
        problems = {i: self._weight_problem(reply, is_training) for i, (reply, _) in pairs.items()}
        if is_training:
            facts = {index: _examine(reply) for index, (reply, _) in pairs.items()}
            for index, (reply, model) in pairs.items():
                problems[index] = problems[index] or _value_problem(facts[index], reply, model)
            problems = self._shape_problems(facts, pairs) | {i: p for i, p in problems.items() if p}
        if self._averaging is Averaging.FLOWERS:
            sound = {i: reply for i, (reply, _) in pairs.items() if not problems.get(i)}
            problems |= self._record_problems(sound, is_training)
        return {
            index: Fault(
                "screened",
                f"client {client_of(replies[index].metadata.src_node_id)} {problem}, "
                "so its reply is dropped",
            )
            for index, problem in sorted(problems.items())
            if problem
        }

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        return {"mirrors": self._mirrors}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        self._mirrors = state["mirrors"]

    def _weight_problem(self, reply: RecordDict, is_training: bool) -> str | None:
        metrics = metrics_in(reply)
        for key in (self._weight_key, self._fairness_key if is_training else None):
            value = metrics.get(key or "")
            is_unfit = isinstance(value, list) and self._averaging is Averaging.FLOWERS
            if is_unfit or (isinstance(value, int | float) and not 0 <= value < math.inf):
                return f'gave "{key}" as {value}'
        return None

    def _shape_problems(
        self, facts: Mapping[int, _Examined], pairs: Mapping[int, tuple[RecordDict, RecordDict]]
    ) -> dict[int, str | None]:
        if self._averaging is Averaging.OWN:
            return {}
        distinct = {id(r): r for _, model in pairs.values() for r in arrays_in(model).values()}
        known = {key: _shapes({k: examine(a) for k, a in r.items()}) for key, r in distinct.items()}
        sent = {i: [known[id(r)] for r in arrays_in(m).values()] for i, (_, m) in pairs.items()}
        found = {index: tuple(map(_shapes, records.values())) for index, records in facts.items()}
        odd = {i: s for i, s in found.items() if not (s and all(r in sent[i] for r in s))}
        mirrored = len(found) - len(odd)
        self._mirrors |= mirrored > len(odd)
        if not odd:
            return {}
        usual, agreeing = Counter(odd.values()).most_common(1)[0]
        is_flowers = self._averaging is Averaging.FLOWERS
        is_slip = self._mirrors and (is_flowers or agreeing < _QUORUM)
        if is_slip or mirrored >= (1 if is_flowers else len(odd)):
            return {index: _difference(shapes, sent[index]) for index, shapes in odd.items()}
        if is_flowers:
            return {i: _difference(shapes, usual) for i, shapes in odd.items() if shapes != usual}
        return {}

    def _record_problems(
        self, replies: Mapping[int, RecordDict], is_training: bool
    ) -> dict[int, str]:
        """Flower ends the run if one reply names its records or its metrics otherwise."""
        names = {index: _record_names(reply, is_training) for index, reply in replies.items()}
        weighed = [
            names[i] for i, reply in replies.items() if self._weight_key in metrics_in(reply)
        ]
        if not weighed:
            return {}
        usual = Counter(weighed).most_common(1)[0][0]
        return {
            index: f"sent {min(own - usual)}, unlike the others"
            if own - usual
            else f"left out {min(usual - own)}"
            for index, own in names.items()
            if own != usual
        }


def legacy_sieve(strategy: object, tracker: RoundTracker, *, is_on: bool) -> Sieve:
    """Screening for the legacy server, whose rounds do not pass through Umbel's loop."""
    screen = Screen(strategy)

    def sieve(messages: list[Message], replies: list[Message]) -> list[Message]:
        faults = screen.faults(messages, replies, is_training=True) if is_on else {}
        for index, fault in faults.items():
            tracker.dropped(replies[index], fault, has_arrived=True)
            replies[index] = in_place_of(replies[index], fault)
        return replies

    return sieve


def fault_in(client: int, reply: Message) -> Fault | None:
    """The failure that a reply itself reports, on either of Flower's APIs."""
    if reply.has_error():
        error = reply.error
        return Fault("error", f"client {client} replied with error {error.code}: {error.reason}")
    if (refusal := refusal_in(reply.content)) is not None:
        return Fault("error", f"client {client} replied: {refusal}")
    return None


def _examine(content: RecordDict) -> _Examined:
    return {
        name: {key: examine(array) for key, array in record.items()}
        for name, record in arrays_in(content).items()
    }


def _shapes(facts: Mapping[str, Facts]) -> _Shapes:
    return frozenset((key, shape) for key, (shape, _) in facts.items())


def _record_names(content: RecordDict, is_training: bool) -> frozenset[str]:
    kinds = (MetricRecord, ArrayRecord) if is_training else MetricRecord
    records = [name for name, record in content.items() if isinstance(record, kinds)]
    return frozenset(
        [f'the record "{name}"' for name in records]
        + [f'the metric "{key}"' for key in metrics_in(content)]
    )


def _value_problem(facts: _Examined, reply: RecordDict, model: RecordDict) -> str | None:
    for name, record in facts.items():
        for key in (key for key, (_, is_finite) in record.items() if not is_finite):
            sent = (other[key] for other in arrays_in(model).values() if key in other)
            if not any(_is_as_finite(arrays_in(reply)[name][key], array) for array in sent):
                return f'sent NaN or infinity in "{key}"'
    return None


def _is_as_finite(returned: Array, sent: Array) -> bool:
    """A model may hold infinities of its own, as in an attention mask."""
    after, before = values_of(returned.data), values_of(sent.data)
    if after is None or before is None or after.shape != before.shape:
        return False
    is_new = ~np.isfinite(after) & (after != before) & ~(np.isnan(after) & (before != before))
    return not is_new.any()


def _difference(found: Sequence[_Shapes], expected: Sequence[_Shapes]) -> str:
    if not found or not expected:
        return "sent no arrays" if expected else "sent arrays, unlike the others"
    record = next((shapes for shapes in found if shapes not in expected), found[0])
    have, want = dict(record), dict(max(expected, key=lambda shapes: len(shapes & record)))
    if missing := sorted(want.keys() - have.keys()):
        return f'left out the array "{missing[0]}"'
    if extra := sorted(have.keys() - want.keys()):
        return f'sent an array "{extra[0]}" that the model does not have'
    for key in sorted(have):
        if have[key] != want[key]:
            sent = "that is not numbers" if have[key] is None else f"with the shape {have[key]}"
            return f'sent "{key}" {sent} in place of {want[key]}'
    return "sent other records of arrays than the others"
