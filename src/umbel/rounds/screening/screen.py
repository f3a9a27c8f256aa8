"""Screens a run's replies, and tells the user whose were dropped.

There are two passes. The first, `faults`, comes before the strategy, and drops what no code can
use: NaN, infinity and impossible numbers of examples. The second, `admit`, is made only when
Flower's own code aggregates, and drops what that code could not average.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from flwr.app import Message, RecordDict

from umbel.flower.app.identity import client_of
from umbel.flower.app.strategies import fairness_key, has_stock_methods, weight_key
from umbel.flower.calls import Fault, in_place_of
from umbel.flower.codec.legacy import legacy_error_in
from umbel.flower.codec.updates import Tensors, Update, UpdateReader
from umbel.flower.patches.aggregation.interface import (
    NO_EXAMPLES,
    AggregationSpec,
    ClientMetrics,
    ScreeningResult,
)
from umbel.rounds.screening import checks
from umbel.rounds.screening.checks import Problems, Updates
from umbel.rounds.screening.message_log import MessageLog
from umbel.rounds.screening.metrics import MetricScreen
from umbel.rounds.tracker import RoundTracker

_T = TypeVar("_T")

# If an app aggregates with its own code, and this many clients all return another layout than
# the model's, that is taken to be on purpose.
_MIN_CLIENTS_TO_RESHAPE = 3


class Screen:
    """Screens the replies of a whole run.

    It sees all messages as a watcher of the Grid. It also serves the patches of Flower, as their
    `AggregationScreen` and `LegacyReplyScreen`.
    """

    def __init__(self, tracker: RoundTracker) -> None:
        self._tracker = tracker
        self._log = MessageLog()
        self._metrics = MetricScreen(tracker)
        self._passed: set[int] = set()
        """The clients whose replies to the latest messages got through the first pass."""
        self._outliers: dict[int, str] = {}
        """The outliers among those replies, by client, until the second pass drops them."""
        self._diverged_rounds: list[int] = []
        """The rounds of the updates since the last finite one. Only the first two matter."""
        self.begin(None)

    def begin(self, strategy: object) -> None:
        """Prepare to screen the next rounds for this strategy."""
        self._replies_match_model = False
        """Whether most replies of some round have had the layout of the arrays that were sent."""
        self._is_stock = has_stock_methods(strategy, "aggregate_train", "aggregate_fit")
        self._weight_key = weight_key(strategy)
        self._loss_key = fairness_key(strategy)

    @property
    def reader(self) -> UpdateReader:
        """The reader for the replies to the latest messages."""
        return self._log.reader

    @property
    def diverged_since(self) -> int | None:
        """The round since which no update has been finite. None unless there were two or more."""
        return self._diverged_rounds[0] if len(self._diverged_rounds) > 1 else None

    def sent(self, messages: Sequence[Message]) -> None:
        """Record messages that are about to go out."""
        self.warn_of_used_outliers()
        self._passed = set()
        self._log.sent(messages, self._tracker.number)

    def received(self, replies: Sequence[Message]) -> None:
        """Record replies before the app gets them, and warn of metrics that are not finite."""
        contents = [
            (client_of(r.metadata.src_node_id), r.content) for r in replies if r.has_content()
        ]
        for client, content in contents:
            self._log.received(client, content, may_be_unpacked=not self._is_stock)
        self._metrics.warn_of_not_finite(contents)

    def faults(self, replies: Sequence[Message], *, is_training: bool) -> dict[int, Fault]:
        """Make the first pass, and return the fault of each unusable reply, by its index."""
        updates = {
            index: self.reader.update(
                client_of(reply.metadata.src_node_id), reply.content, self._weight_key, is_training
            )
            for index, reply in enumerate(replies)
            if reply.has_content() and legacy_error_in(reply.content) is None
        }
        problems = self._first_pass_problems(
            updates, self._weight_key, self._loss_key if is_training else None
        )
        usable = _without(updates, problems)
        self._passed = {update.client for update in usable.values()}
        if is_training and updates:
            if all(self._value_problem(update) for update in updates.values()):
                self._diverged_rounds += [self._tracker.number] * min(len(updates), 2)
            else:
                self._diverged_rounds = []
        if is_training and not self._is_stock:
            outliers = checks.norm_outliers(usable, self._models(usable))
            outliers |= checks.weight_outliers(usable, self._weight_key)
            self._outliers = {usable[index].client: text for index, text in outliers.items()}
        return _faults(updates, problems)

    def is_faulty(self, reply: Message) -> bool:
        """Whether the first pass will drop a reply to training. This records nothing."""
        client = client_of(reply.metadata.src_node_id)
        update = UpdateReader().update(client, reply.content, self._weight_key, True)
        return bool(self._first_pass_problems({0: update}, self._weight_key, self._loss_key))

    def replace_unusable(self, replies: Sequence[Message], *, is_training: bool) -> list[Message]:
        """Make the first pass, and return the replies with an error in place of each unusable one.

        This is for buffered rounds, and for a legacy server with a `fit` of its own.
        """
        faults = self.faults(replies, is_training=is_training)
        for index, fault in faults.items():
            self._tracker.dropped(replies[index], fault, has_arrived=True)
        return [in_place_of(r, faults[i]) if i in faults else r for i, r in enumerate(replies)]

    def admit(self, updates: Updates, spec: AggregationSpec) -> ScreeningResult:
        """Make the second pass, over the replies that a part of Flower is about to use."""
        is_whole_round = {update.client for update in updates.values()} == self._passed
        empty = {i: u for i, u in updates.items() if spec.averages and u.weight == 0}
        if spec.keeps_empty and len(empty) < len(updates):
            empty = {}
        problems = self._second_pass_problems(
            _without(updates, empty), spec, is_whole_round=is_whole_round
        )
        faults = _faults(updates, problems)
        message_type = self._log.message_types["train" if spec.is_training else "evaluate"]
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
            return ScreeningResult(faults, is_all_empty=not problems)
        first = checks.first_of_usual_precision(_without(updates, {**empty, **faults}))
        return ScreeningResult(faults, frozenset(empty), first=first)

    def warn_of_used_outliers(self) -> None:
        """Warn of the outliers that went to the app's own aggregation, which may have used them."""
        outliers, self._outliers = self._outliers, {}
        for client, problem in outliers.items():
            self._warn_of_outlier(client, f"{problem}; the app's own aggregation was given it")

    def sender_of(self, content: RecordDict) -> int | None:
        """Return the client that sent this very object, or None if the app has made it."""
        return self._log.sender_of(content)

    def identify_senders(self, updates: Sequence[Update]) -> dict[int, Update]:
        """Return, by index, the updates that match a client's reply, with that client filled in."""
        return self._log.identify_senders(updates)

    def aggregated(self, failure: str | None) -> None:
        """Record why the round's training gave no model, or with None, that it gave one."""
        self._tracker.aggregated(failure)

    def warn_of_repair(self, content: RecordDict, problem: str) -> None:
        """Warn the user of a problem that has been repaired in this reply."""
        if (client := self.sender_of(content)) is not None:
            self._tracker.name_clients([client], problem)

    def warn_of_scaled_noise(self, replies: int, expected: int) -> None:
        """Warn the user that a DP wrapper has had to scale its noise for fewer replies."""
        self._tracker.notify(
            f"the wrapper for differential privacy counts on {expected:,} updates and has "
            f"{replies:,}, so its noise is scaled for those",
            topic="scaled noise",
        )

    def robust_metrics_mean(self, replies: ClientMetrics, weight_key: str) -> dict[str, Any] | None:
        """Average the usable metrics, or return None if Flower's function can average all."""
        return self._metrics.robust_metrics_mean(replies, weight_key)

    def combine_metrics(self, replies: ClientMetrics, combine: Callable[[list[int]], _T]) -> _T:
        """Call the app's function for metrics. `combine` takes the indices of the replies."""
        return self._metrics.combine(replies, combine)

    def state(self) -> dict[str, object]:
        """Return what a checkpoint must keep. The keys are part of its format."""
        return {"mirrors": self._replies_match_model, "diverged_rounds": self._diverged_rounds[:2]}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state` returned."""
        self._replies_match_model = state["mirrors"]
        self._diverged_rounds = state.get("diverged_rounds", [])  # older checkpoints lack it

    def _value_problem(self, update: Update) -> str | None:
        return checks.value_problem(update, self._log.sent_to(update.client).records)

    def _first_pass_problems(
        self, updates: Updates, weight_key: str, loss_key: str | None
    ) -> Problems:
        return {
            index: problem
            for index, update in updates.items()
            if (
                problem := checks.weight_problem(update, weight_key, loss_key)
                or self._value_problem(update)
            )
        }

    def _second_pass_problems(
        self, updates: Updates, spec: AggregationSpec, *, is_whole_round: bool
    ) -> Problems:
        """Run the checks of the second pass, each on the replies that have passed those before."""
        problems: Problems = {}
        if spec.averages:  # replies in an app's own loop have had no first pass
            unseen = {i: u for i, u in updates.items() if u.client not in self._passed}
            problems |= self._first_pass_problems(unseen, spec.weight_key, spec.loss_key)
        if spec.compares_arrays or (spec.is_training and not spec.is_legacy):
            problems |= self._layout_problems(_without(updates, problems), spec, is_whole_round)
        problems |= checks.record_problems(_without(updates, problems), spec.weight_key)
        if spec.loss_key:
            problems |= checks.loss_problems(_without(updates, problems), spec.loss_key)
        if spec.is_legacy and spec.compares_arrays:
            usable = _without(updates, problems)
            problems |= checks.integer_problems(usable, self._models(usable))
        if spec.averages:
            problems |= self._outlier_problems(_without(updates, problems), spec)
        return problems

    def _models(self, updates: Updates) -> dict[int, Tensors]:
        """Return, for each update, the model that its client was sent."""
        return {i: self._log.sent_to(u.client).model_for(u.tensors) for i, u in updates.items()}

    def _outlier_problems(self, updates: Updates, spec: AggregationSpec) -> Problems:
        problems: Problems = {}
        if spec.compares_arrays:
            problems = checks.norm_outliers(updates, self._models(updates))
        if spec.withstands_outliers:
            for index, problem in problems.items():
                client = updates[index].client
                self._warn_of_outlier(client, f"{problem}, which the strategy withstands")
            problems = {}
        if not spec.keeps_empty:
            problems |= checks.weight_outliers(updates, spec.weight_key)
        return problems

    def _warn_of_outlier(self, client: int, text: str) -> None:
        self._tracker.notify(f"client {client} {text}", topic=("outlier", client))

    def _layout_problems(
        self, updates: Updates, spec: AggregationSpec, is_whole_round: bool
    ) -> Problems:
        """Find the replies whose arrays have other keys or shapes than expected.

        The expected layout is that of the replies which match the model, or else the most common.
        """
        if not updates:
            return {}
        if not spec.compares_arrays:
            keys = {i: checks.layout_of(u.tensors, with_shapes=False) for i, u in updates.items()}
            return checks.layout_problems(keys, checks.most_common_of(keys.values()))
        found = {index: checks.layout_of(update.tensors) for index, update in updates.items()}
        alike = [x for i, x in found.items() if x in self._log.sent_to(updates[i].client).layouts]
        self._replies_match_model |= 2 * len(alike) > len(found)
        # The mean of a part of a round, or of replies that the app has rewritten, need not have the
        # layout of the model.
        must_match_model = (
            self._replies_match_model
            and is_whole_round
            and (self._is_stock or len(found) < _MIN_CLIENTS_TO_RESHAPE)
        )
        if must_match_model and not alike:
            alike = [checks.layout_of(model) for model in self._models(updates).values()]
        return checks.layout_problems(found, checks.most_common_of(alike or found.values()))


def _without(updates: Updates, left_out: Mapping[int, object]) -> Updates:
    return {i: u for i, u in updates.items() if i not in left_out} if left_out else updates


def _faults(updates: Updates, problems: Problems) -> dict[int, Fault]:
    return {
        index: Fault("screened", f"client {updates[index].client} {text}, so its reply is dropped")
        for index, text in sorted(problems.items())
    }
