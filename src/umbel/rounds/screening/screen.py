"""Screens a run's replies, and tells the user whose were dropped.

There are two passes. The first, before the strategy, takes out what no code can use: NaN, infinity
and impossible numbers of examples. The second is made only by Flower's own aggregation, and takes
out what that could not average.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from flwr.app import Message, RecordDict

from umbel.flower.app.identity import client_of
from umbel.flower.app.strategies import fairness_key, runs_only_flowers, weight_key
from umbel.flower.calls import Fault, in_place_of
from umbel.flower.codec.updates import Examiner, Tensors, Update
from umbel.flower.patches.aggregation.intake import NO_EXAMPLES, Intake, SentMetrics, Verdict
from umbel.flower.patches.legacy_server import refusal_in
from umbel.rounds.screening import checks
from umbel.rounds.screening.checks import Problems, Updates
from umbel.rounds.screening.metrics import MetricScreen
from umbel.rounds.screening.traffic import Traffic
from umbel.rounds.tracker import RoundTracker

_T = TypeVar("_T")

_QUORUM = 3  # so many clients that change a model's shape alike, for the app's own code, mean to


class Screen:
    """One for a whole run. It watches the Grid, and is the `Gate` of Flower's aggregation."""

    def __init__(self, tracker: RoundTracker) -> None:
        self._tracker = tracker
        self._traffic = Traffic()
        self._metrics = MetricScreen(tracker)
        self._passed: set[int] = set()
        """The clients whose replies to the last send have got through the first pass."""
        self._outliers: dict[int, str] = {}
        """The problem of each of those that is an outlier, until Flower's code has seen it."""
        self._diverged_rounds: list[int] = []
        """For each update since the last finite one, its round."""
        self.begin(None)

    def begin(self, strategy: object) -> None:
        """Hear which strategy the next rounds are for."""
        self._mirrors = False  # whether replies have been seen to have the shapes that were sent
        self._is_stock = runs_only_flowers(strategy, "aggregate_train", "aggregate_fit")
        self._weight_key = weight_key(strategy)
        self._loss_key = fairness_key(strategy)

    @property
    def examiner(self) -> Examiner:
        """For the replies to the last send."""
        return self._traffic.examiner

    @property
    def diverged_since(self) -> int | None:
        """The round since which no update has been finite, unless that is one odd reply."""
        return self._diverged_rounds[0] if len(self._diverged_rounds) > 1 else None

    def sent(self, messages: Sequence[Message]) -> None:
        """Hear of messages before they go out."""
        self.name_used_outliers()
        self._passed = set()
        self._traffic.sent(messages, self._tracker.number)

    def received(self, replies: Sequence[Message]) -> None:
        """Hear of replies before the app gets them."""
        contents = [
            (client_of(r.metadata.src_node_id), r.content) for r in replies if r.has_content()
        ]
        for client, content in contents:
            self._traffic.received(client, content, may_be_unpacked=not self._is_stock)
        self._metrics.name_not_finite(contents)

    def faults(self, replies: Sequence[Message], *, is_training: bool) -> dict[int, Fault]:
        """The first pass: the fault of each reply that has one, by its index."""
        updates = {
            index: self.examiner.update(
                client_of(reply.metadata.src_node_id), reply.content, self._weight_key, is_training
            )
            for index, reply in enumerate(replies)
            if reply.has_content() and refusal_in(reply.content) is None
        }
        problems = self._unusable(
            updates, self._weight_key, self._loss_key if is_training else None
        )
        sound = _without(updates, problems)
        self._passed = {update.client for update in sound.values()}
        if is_training and updates:
            if all(self._value_problem(update) for update in updates.values()):
                self._diverged_rounds += [self._tracker.number] * min(len(updates), 2)
            else:
                self._diverged_rounds = []
        if is_training and not self._is_stock:
            outliers = checks.norm_outliers(sound, self._models(sound))
            outliers |= checks.weight_outliers(sound, self._weight_key)
            self._outliers = {sound[index].client: text for index, text in outliers.items()}
        return _faults(updates, problems)

    def sieve(self, replies: Sequence[Message], *, is_training: bool) -> list[Message]:
        """The first pass for the legacy server, whose rounds do not pass through Umbel's loop."""
        faults = self.faults(replies, is_training=is_training)
        for index, fault in faults.items():
            self._tracker.dropped(replies[index], fault, has_arrived=True)
        return [in_place_of(r, faults[i]) if i in faults else r for i, r in enumerate(replies)]

    def admit(self, updates: Updates, intake: Intake) -> Verdict:
        """The second pass: screen the replies that a part of Flower is about to use."""
        is_whole_round = {update.client for update in updates.values()} == self._passed
        empty = {i: u for i, u in updates.items() if intake.averages and u.weight == 0}
        if intake.keeps_empty and len(empty) < len(updates):
            empty = {}
        problems = self._unfit(_without(updates, empty), intake, is_whole_round=is_whole_round)
        faults = _faults(updates, problems)
        message_type = self._traffic.message_types["train" if intake.is_training else "evaluate"]
        for index, fault in faults.items():
            self._outliers.pop(updates[index].client, None)
            self._tracker.screened(updates[index].client, message_type, fault)
        self._tracker.name_clients(
            [update.client for update in empty.values()],
            f"had no examples to {message_type} on, and so no part in the mean",
            is_warning=False,
        )
        if empty and len(empty) + len(faults) == len(updates):
            faults |= dict.fromkeys(empty, Fault("screened", NO_EXAMPLES))
            return Verdict(faults, is_all_empty=not problems)
        first = checks.first_of_usual_precision(_without(updates, {**empty, **faults}))
        return Verdict(faults, frozenset(empty), first=first)

    def name_used_outliers(self) -> None:
        """Warn of the outliers that only the app's own code has had, which may have used them."""
        outliers, self._outliers = self._outliers, {}
        for client, problem in outliers.items():
            self._name_outlier(client, f"{problem}; the app's own aggregation was given it")

    def sender_of(self, content: RecordDict) -> int | None:
        """The client that sent this very object, or None if the app has made it."""
        return self._traffic.sender_of(content)

    def trace(self, updates: Sequence[Update]) -> dict[int, Update]:
        """Those whose arrays a client has sent, by their index, each with that client."""
        return self._traffic.trace(updates)

    def aggregated(self, failure: str | None) -> None:
        """Hear that Flower has made a model from the round's training, or else why it has not."""
        self._tracker.aggregated(failure)

    def name_sender(self, content: RecordDict, problem: str) -> None:
        """Tell the user of a reply that has been mended."""
        if (client := self.sender_of(content)) is not None:
            self._tracker.name_clients([client], problem)

    def scaled_noise(self, replies: int, expected: int) -> None:
        """Hear that a wrapper for privacy has had to scale its noise for fewer replies."""
        self._tracker.notify(
            f"the wrapper for differential privacy counts on {expected:,} updates and has "
            f"{replies:,}, so its noise is scaled for those",
            topic="scaled noise",
        )

    def mean_despite_faults(self, replies: SentMetrics, weight_key: str) -> dict[str, Any] | None:
        """The weighted mean of the metrics, or None if Flower's own function will do."""
        return self._metrics.mean_despite_faults(replies, weight_key)

    def combine_metrics(self, replies: SentMetrics, combine: Callable[[list[int]], _T]) -> _T:
        """Call the app's function for metrics, with the indices of the replies that it gets."""
        return self._metrics.combine(replies, combine)

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        return {"mirrors": self._mirrors, "diverged_rounds": self._diverged_rounds[:2]}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave."""
        self._mirrors, self._diverged_rounds = state["mirrors"], state.get("diverged_rounds", [])

    def _value_problem(self, update: Update) -> str | None:
        return checks.value_problem(update, self._traffic.sent_to(update.client).records)

    def _unusable(self, updates: Updates, weight_key: str, loss_key: str | None) -> Problems:
        return {
            index: problem
            for index, update in updates.items()
            if (
                problem := checks.weight_problem(update, weight_key, loss_key)
                or self._value_problem(update)
            )
        }

    def _unfit(self, updates: Updates, intake: Intake, *, is_whole_round: bool) -> Problems:
        """Each test is made on those that have passed the ones before it."""
        problems: Problems = {}
        if intake.averages:  # a loop of the app's own has had no first pass
            unseen = {i: u for i, u in updates.items() if u.client not in self._passed}
            problems |= self._unusable(unseen, intake.weight_key, intake.loss_key)
        if intake.compares_arrays or (intake.is_training and not intake.is_legacy):
            problems |= self._odd_layouts(_without(updates, problems), intake, is_whole_round)
        problems |= checks.record_problems(_without(updates, problems), intake.weight_key)
        if intake.loss_key:
            problems |= checks.loss_problems(_without(updates, problems), intake.loss_key)
        if intake.is_legacy and intake.compares_arrays:
            sound = _without(updates, problems)
            problems |= checks.integer_problems(sound, self._models(sound))
        if intake.averages:
            problems |= self._harmful_outliers(_without(updates, problems), intake)
        return problems

    def _models(self, updates: Updates) -> dict[int, Tensors]:
        return {i: self._traffic.sent_to(u.client).model_for(u.tensors) for i, u in updates.items()}

    def _harmful_outliers(self, updates: Updates, intake: Intake) -> Problems:
        far = checks.norm_outliers(updates, self._models(updates)) if intake.compares_arrays else {}
        if intake.withstands_outliers:
            for index, problem in far.items():
                self._name_outlier(
                    updates[index].client, f"{problem}, which the strategy withstands"
                )
            far = {}
        return (
            far if intake.keeps_empty else far | checks.weight_outliers(updates, intake.weight_key)
        )

    def _name_outlier(self, client: int, text: str) -> None:
        self._tracker.notify(f"client {client} {text}", topic=("outlier", client))

    def _odd_layouts(self, updates: Updates, intake: Intake, is_whole_round: bool) -> Problems:
        """Replies that are like the model decide, and else the commonest."""
        if not updates:
            return {}
        if not intake.compares_arrays:
            keys = {i: checks.layout_of(u.tensors, with_shapes=False) for i, u in updates.items()}
            return checks.layout_problems(keys, checks.commonest(keys.values()))
        found = {index: checks.layout_of(update.tensors) for index, update in updates.items()}
        alike = [
            x for i, x in found.items() if x in self._traffic.sent_to(updates[i].client).layouts
        ]
        self._mirrors |= 2 * len(alike) > len(found)
        # The mean of a part of a round, or of what the app has rewritten, need not be a model.
        is_slip = self._mirrors and is_whole_round and (self._is_stock or len(found) < _QUORUM)
        if is_slip and not alike:
            alike = [checks.layout_of(model) for model in self._models(updates).values()]
        return checks.layout_problems(found, checks.commonest(alike or found.values()))


def fault_in(client: int, reply: Message) -> Fault | None:
    """The failure that a reply itself reports, on either of Flower's APIs."""
    if reply.has_error():
        error = reply.error
        return Fault("error", f"client {client} replied with error {error.code}: {error.reason}")
    if (refusal := refusal_in(reply.content)) is not None:
        return Fault("error", f"client {client} replied: {refusal}")
    return None


def _without(updates: Updates, left_out: Mapping[int, object]) -> Updates:
    return {i: u for i, u in updates.items() if i not in left_out} if left_out else updates


def _faults(updates: Updates, problems: Problems) -> dict[int, Fault]:
    return {
        index: Fault("screened", f"client {updates[index].client} {text}, so its reply is dropped")
        for index, text in sorted(problems.items())
    }
