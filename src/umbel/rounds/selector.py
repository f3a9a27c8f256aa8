"""Applies the selection policies in each round, and keeps the history that they decide by."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from flwr.serverapp import Grid

from umbel.errors import InputError, RunError
from umbel.flower.app.identity import client_of, node_of
from umbel.flower.app.loading import app_traceback
from umbel.flower.patches.sampling import Sample
from umbel.rounds.network import Network
from umbel.rounds.options import AUTO, RoundOptions
from umbel.rounds.tracker import RoundTracker
from umbel.selection.clients import SelectionRequest, choose_clients, rank_idle_clients
from umbel.selection.history import ClientHistory, Clients, Floats, TrainingOutcome
from umbel.selection.score import Candidate, Score
from umbel.selection.stragglers import RECENT_ROUNDS, Cutoff, auto_deadline
from umbel.units import format_count


class ClientSelector:
    """Chooses the clients and the deadline of each round."""

    def __init__(
        self, options: RoundOptions, seed: int, network: Network, tracker: RoundTracker
    ) -> None:
        self.score: Score | None = None
        self._options = options
        self._seed = seed
        self._network = network
        self._tracker = tracker
        self._history = ClientHistory.blank(network.clients) if options.selection_flags else None
        self._metrics: dict[int, Mapping[str, object]] = {}
        self._recent_medians: dict[str, list[float]] = {"train": [], "evaluate": []}
        self._turns = 0
        self._unchecked_count = options.clients_per_round
        self._guesses: Floats | None = None
        self._wanted = self._spare = 0
        self._is_catching_up = False
        self._was_used = np.zeros(network.clients if options.loop_flags else 0, bool)
        self._was_late = self._was_used.copy()

    def forget_links(self) -> None:
        """Forget the measured latencies, since the aggregator has moved."""
        self._history = self._history and self._history.after_move()

    def sample(self, model_bytes: int, grid: Grid, _min_nodes: int, count: int) -> Sample | None:
        """Answer the strategy's call of `sample_nodes`. None leaves the choice to Flower."""
        self._add_new_nodes()
        if self._history is None:
            return None
        options, nodes = self._options, list(grid.get_node_ids())
        wanted = math.ceil(round(count * (1 + (options.over_select or 0)), 6))
        online = [client_of(node) for node in nodes]
        ballot = replace(
            self._request(model_bytes, online, wanted), count=count, spare=wanted - count
        )
        clients, excluded, readmitted, overdue = choose_clients(
            options.select, ballot, options.max_latency or math.inf
        )
        # A client that was picked for having waited too long must not be cut off as late.
        self._is_catching_up |= overdue > 0
        welcome = clients[count : 0 if overdue else len(clients) - readmitted]
        spare = [c for c in welcome if ballot.scores is None or ballot.scores[c]]
        self._wanted, self._spare = self._wanted + count, self._spare + len(spare)
        if readmitted and len(nodes) - excluded < count + (options.select == "latency"):
            self._tracker.notify(
                f"{excluded:,} of {format_count(len(nodes), 'node')} are over --max-latency, and "
                f"the strategy wants {count:,}; the nearest of those make up the number",
                topic="readmitted",
            )
        return [node_of(client) for client in clients[:count] + spare], nodes

    def rank(
        self,
        model_bytes: int,
        turns: int,
        training: Collection[int],
        online: list[int],
        places: int,
    ) -> list[int]:
        """Order the idle clients for a buffered round of `turns` updates, with `places` calls."""
        self._add_new_nodes()
        options, request = self._options, self._request(model_bytes, online, places)
        return rank_idle_clients(
            options.select,
            replace(request, count=turns),
            training,
            places,
            options.max_latency or math.inf,
        )

    def check_count(self, asked: int) -> None:
        """Refuse a strategy whose first training takes no notice of `--clients-per-round`."""
        count, extra = self._unchecked_count, self._options.over_select or 0
        if count and asked and not count <= asked <= math.ceil(count * (1 + extra)):
            raise InputError(
                f"the app trained {format_count(asked, 'client')} when it was set to {count:,}; "
                "setting the clients a round needs a strategy that goes by fraction_train and "
                "min_train_nodes, or by fraction_fit and min_fit_clients, as FedAvg does"
            )
        self._unchecked_count = None if asked else count

    def cutoff(self, phase: str, asked: int, timeout: float) -> Cutoff:
        """When to stop waiting for this many messages, of "train" or "evaluate"."""
        deadline, medians = self._options.deadline, self._recent_medians[phase]
        is_auto = deadline == AUTO and not self._is_catching_up
        return Cutoff(
            deadline=min(timeout, deadline) if isinstance(deadline, float) else timeout,
            soft_deadline=auto_deadline(medians) if is_auto else math.inf,
            enough=max(self._wanted, asked - self._spare) if self._spare else math.inf,
        )

    def note_times(self, phase: str, seconds: Sequence[float]) -> None:
        """Record how long a phase's replies took. A late one counts until the wait ended."""
        if seconds and not self._is_catching_up:
            medians = [*self._recent_medians[phase], statistics.median(seconds)]
            self._recent_medians[phase] = medians[-RECENT_ROUNDS:]

    def learn(
        self, outcomes: Sequence[TrainingOutcome], metrics: Mapping[int, Mapping[str, object]]
    ) -> None:
        """Record how each client's training went, and the metrics of each usable reply."""
        self._add_new_nodes()
        if self._history and self._guesses is not None:
            self._history = self._history.after_round(
                self._tracker.number, outcomes, self._guesses, is_last_chance=self._is_catching_up
            )
            self._turns += len(outcomes)
        elif self._history and outcomes:
            self._tracker.notify(
                "the strategy picks its clients by itself, without Flower's sampling, so "
                f"{' and '.join(self._options.selection_flags)} changed nothing"
            )
        if self.score:
            self._metrics.update(metrics)
        if self._options.loop_flags:
            self._was_used[[o.client for o in outcomes if o.is_usable]] = True
            self._was_late[[o.client for o in outcomes if o.is_late]] = True
        self._guesses, self._wanted, self._spare, self._is_catching_up = None, 0, 0, False

    def warn_of_unused_data(self, *, is_last_round: bool) -> None:
        """Warn of clients that never train, once all could have had a turn or the run ends."""
        options, clients = self._options, self._network.clients
        if is_last_round and (count := int((self._was_late & ~self._was_used).sum())):
            self._tracker.notify(
                f"{count:,} of the {clients:,} clients came late whenever they were asked, so "
                "their data is unused"
            )
        if not self._history or not (options.select == "latency" or options.max_latency):
            return
        unused = (self._history.last_asked == 0) & ~self._was_late
        if options.select != "latency":
            unused &= self._history.rtt_seconds > (options.max_latency or 0)
        if (count := int(unused.sum())) and (is_last_round or self._turns >= clients):
            cause = "--select latency" if options.select == "latency" else "--max-latency"
            self._tracker.notify(
                f"{cause} has never picked {count:,} of the {clients:,} clients, so their data is "
                "unused, which can cost accuracy"
                + ("; --select utility leaves none out" if options.select == "latency" else ""),
                topic="unused",
            )

    def state(self) -> dict[str, object]:
        """What a checkpoint must keep."""
        return {
            "history": self._history and asdict(self._history),
            "metrics": self._metrics,
            "recent_medians": self._recent_medians,
            "was_used": self._was_used,
            "was_late": self._was_late,
            "turns": self._turns,
            "sample": (self._guesses, self._wanted, self._spare, self._is_catching_up),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state` gave. A history is used only if the options need one."""
        self._metrics, self._recent_medians = state["metrics"], state["recent_medians"]
        self._turns = state["turns"]
        if self._history and state["history"]:
            self._history = ClientHistory(**state["history"])
        if self._options.loop_flags and len(state["was_used"]):
            self._was_used, self._was_late = state["was_used"], state["was_late"]
        if sample := state.get("sample"):
            self._guesses, self._wanted, self._spare, self._is_catching_up = sample

    def _request(self, model_bytes: int, online: list[int], count: int) -> SelectionRequest:
        """What a policy needs to choose this many. With no history, it can only draw at random."""
        network, available = self._network, np.array(online, np.intp)
        guesses, scores = np.ones(network.clients), None
        if self._history:
            if self._guesses is None:
                self._history = network.probed(self._history, self._tracker.number)
            guesses = self._guesses = network.guess_busy_seconds(model_bytes, count)
            scores = self._scores(available, self._history.predicted_seconds(guesses))
        return SelectionRequest(
            round=self._tracker.number,
            seed=self._seed,
            count=count,
            available=available,
            history=self._history or ClientHistory.blank(network.clients),
            guessed_busy_seconds=guesses,
            aggregator=network.aggregator,
            scores=scores,
        )

    def _add_new_nodes(self) -> None:
        """Extend the records to the nodes that have joined a cluster."""
        if self._options.loop_flags and (more := self._network.clients - len(self._was_used)):
            self._history = self._history and self._history.widened(self._network.clients)
            self._was_used = np.pad(self._was_used, (0, more))
            self._was_late = np.pad(self._was_late, (0, more))

    def _scores(self, available: Clients, predicted_seconds: Floats) -> Floats | None:
        if not self.score:
            return None
        scores = np.zeros(self._network.clients)
        for client in available.tolist():
            name, traits = self._network.describe(client)
            candidate = Candidate(
                client=client,
                name=name,
                round=self._tracker.number,
                predicted_seconds=float(predicted_seconds[client]),
                traits=dict(traits),
                metrics=dict(self._metrics.get(client, {})),
            )
            scores[client] = _ask(self.score, candidate)
        return scores


def _ask(score: Score, candidate: Candidate) -> float:
    try:
        factor = score(candidate)
    except Exception as error:
        raise RunError(
            f"--score failed for client {candidate.client}:\n{app_traceback(error)}"
        ) from None
    if not (isinstance(factor, int | float | np.number | np.bool_) and 0 <= factor < math.inf):
        raise RunError(
            f"--score gave {factor!r} for client {candidate.client}; return a number from 0 up"
        )
    return float(factor)
