"""A strategy wrapper that picks clients by how quickly they have answered."""

import logging
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from umbel.errors import InputError
from umbel.flower.app.strategies import privacy_of
from umbel.flower.codec.content import statistical_utility
from umbel.flower.patches.sampling import (
    Sample,
    override_sampling,
    patch_sample_nodes,
    stock_sample_nodes,
)
from umbel.rounds.privacy import refuse_leaking_selection
from umbel.selection.clients import SelectionRequest, choose_clients
from umbel.selection.history import ClientHistory, Clients, TrainingOutcome
from umbel.stock.mod import PROFILE_KEY
from umbel.stock.timing import TimingGrid
from umbel.units import whole_number

_LOG = logging.getLogger("flwr")


class SelectByResponseTime(Strategy):
    """Wraps a strategy, which still says how many clients train, and still aggregates.

    A node's time is learned only when it trains, so each is tried once before any is tried twice.

    Args:
        strategy: One that samples as `FedAvg` does. A privacy wrapper goes inside this one.
        select: "speed" favours the quick, and starves no one. "utility" also favours clients with
            a high loss, so its choice tells of their data. "latency" always takes the quickest.
        seed: For the draws of "speed" and "utility".
    """

    def __init__(self, strategy: Strategy, *, select: str = "speed", seed: int = 0) -> None:
        if select not in ("speed", "utility", "latency"):
            raise InputError(f'select is {select!r}; give "speed", "utility" or "latency"')
        if type(strategy).start is not Strategy.start:
            raise InputError(
                f"{type(strategy).__name__} has a start of its own, which a wrapper would not run"
            )
        refuse_leaking_selection(select, privacy_of(strategy), 'select="{}"')
        self.strategy = strategy
        self.response_seconds: dict[int, float] = {}
        """How long each node's last training took, from the send to the reply."""
        self.profiles: dict[int, dict[str, Any]] = {}
        """What each node's last training used, if the ClientApp has `profile_mod`."""
        self._select = select
        self._seed = whole_number(seed, "seed", minimum=0)
        self._indexes: dict[int, int] = {}
        self._history = ClientHistory.blank(0)
        self._rounds = 0
        self._has_sampled = False
        self._sent: dict[int, RecordDict] = {}
        self._grid: TimingGrid | None = None

    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> Result:
        """Run the rounds, as `Strategy.start` does."""
        patch_sample_nodes(self.strategy)
        self._grid = TimingGrid(grid)
        return super().start(cast(Grid, self._grid), *args, **kwargs)

    def summary(self) -> None:
        """Log the settings."""
        _LOG.info("\t├──> Selection by response time: %s", self._select)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the wrapped strategy's messages, for the clients that this wrapper chooses."""
        if self._grid is None:
            raise InputError("SelectByResponseTime must be the outermost strategy: call its start")
        self._rounds += 1
        self._has_sampled = False
        with override_sampling(self._sample):
            messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        if messages and not self._has_sampled:
            _LOG.warning("The strategy did not call sample_nodes, so response times chose nothing.")
        self._sent = {message.metadata.dst_node_id: message.content for message in messages}
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Record the response times, and let the wrapped strategy aggregate the replies."""
        replies = list(replies)
        self._learn({reply.metadata.src_node_id: reply for reply in replies})
        return self.strategy.aggregate_train(server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Leave the choice of clients for evaluation to the wrapped strategy."""
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Let the wrapped strategy aggregate the evaluations."""
        return self.strategy.aggregate_evaluate(server_round, replies)

    def _sample(self, grid: Grid, min_nodes: int, count: int) -> Sample:
        _, nodes = stock_sample_nodes(grid, min_nodes, 0)  # it waits until there are enough
        indexes = np.array([self._index_of(node) for node in sorted(nodes)], np.intp)
        self._has_sampled = True
        # A node that has never answered is tried again whenever all others could have had a turn.
        last_asked = self._history.last_asked[indexes]
        is_due = (last_asked == 0) | ((self._rounds - last_asked) * count > len(indexes))
        is_new = is_due & np.isnan(self._history.rtt_seconds[indexes])
        newcomers = self._choose("random", indexes[is_new], count)
        policy = "utility" if self._select == "speed" else self._select  # "speed" records no worth
        others = self._choose(policy, indexes[~is_new], count - len(newcomers))
        known = list(self._indexes)
        return [known[index] for index in newcomers + others], nodes

    def _choose(self, policy: str, indexes: Clients, count: int) -> list[int]:
        request = SelectionRequest(
            round=self._rounds,
            seed=self._seed,
            count=count,
            available=indexes,
            history=self._history,
            guessed_busy_seconds=np.zeros(len(self._indexes)),
        )
        return choose_clients(policy, request).clients if count else []

    def _index_of(self, node: int) -> int:
        """Number the nodes from 0, as the policies need. Flower's node ids are random."""
        if node not in self._indexes:
            self._indexes[node] = len(self._indexes)
            self._history = self._history.widened(len(self._indexes))
        return self._indexes[node]

    def _learn(self, replies: dict[int, Message]) -> None:
        assert self._grid is not None
        outcomes, probes = [], []
        for node, sent in self._sent.items():
            reply, seconds = replies.get(node), self._grid.seconds[node]
            content = reply.content if reply and reply.has_content() else None
            worth = None
            if content and self._select == "utility":
                worth = statistical_utility(content, sent)
            index = self._index_of(node)
            outcomes.append(TrainingOutcome(index, 0.0, content is not None, worth=worth))
            probes.append([np.nan if content is None else seconds])
            self.response_seconds[node] = seconds
            if content and PROFILE_KEY in content:
                self.profiles[node] = dict(content[PROFILE_KEY])
        # Link and computing cannot be told apart here, so the whole time counts as latency.
        indexes = np.array([outcome.client for outcome in outcomes], np.intp)
        history = self._history.after_probes(indexes, np.reshape(probes, (-1, 1)))
        self._history = history.after_round(self._rounds, outcomes, np.zeros(len(self._indexes)))
        self._sent = {}
