"""The one round loop, which runs the rounds of every kind of server, and commits each."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from flwr.app import ArrayRecord, RecordDict

from umbel.errors import UmbelError
from umbel.flower.adapter import LoopState, Phase, ServerAdapter
from umbel.flower.app.strategies import central_privacy, set_train_count
from umbel.flower.codec.state import StateCodec
from umbel.rounds.buffering.refusals import check_server
from umbel.rounds.buffering.rounds import BufferedPhases
from umbel.rounds.checkpointer import BUFFER, Checkpointed, Checkpointer, Restored
from umbel.rounds.client_states import ClientStates
from umbel.rounds.compression import check_compression
from umbel.rounds.exchange import PhaseExchange
from umbel.rounds.interface import LoopGrid
from umbel.rounds.journal import Entries, Journal, ReplayJournal, SecureJournal
from umbel.rounds.network import Network
from umbel.rounds.options import RoundOptions, refuse_cutoffs, refuse_without_loop
from umbel.rounds.own_loop_state import OwnLoopState
from umbel.rounds.phases import Phases
from umbel.rounds.placement import AggregatorPlacement
from umbel.rounds.privacy import check_options
from umbel.rounds.ruin import ModelValidator
from umbel.rounds.screening.screen import Screen
from umbel.rounds.selector import ClientSelector
from umbel.rounds.speedups import BufferCheck
from umbel.rounds.stopping import TargetStop
from umbel.rounds.tracker import RoundTracker
from umbel.runs.checkpoints import Checkpoints, Position


class RoundLoop:
    """Runs each of the app's loops over rounds, and holds what lasts from one to the next."""

    def __init__(
        self,
        options: RoundOptions,
        seed: int,
        network: Network,
        grid: LoopGrid,
        tracker: RoundTracker,
        checkpoints: Checkpoints | None,
        client_states: ClientStates,
        server_state: RecordDict,
        screen: Screen | None = None,
        validator: ModelValidator | None = None,
        target: TargetStop | None = None,
    ) -> None:
        self.selector = ClientSelector(options, seed, network, tracker)
        self.placement = AggregatorPlacement(
            options.move_above_seconds, network, tracker, self.selector.forget_links
        )
        self.on_early_stop: Callable[[ArrayRecord], object] = id
        """Is given the last weights when the app leaves a loop by an exception."""
        self._options = options
        self._network = network
        self._grid = grid
        self._tracker = tracker
        self._checkpoints = checkpoints
        self._client_states = client_states
        self._server_state = server_state
        self._target = target or TargetStop(options.target, tracker)
        self._screen = screen
        self._validator = validator
        self._calls = itertools.count(1)

    def run(self, adapter: ServerAdapter, rounds: int) -> None:
        """Run the rounds of a strategy, on either API: select, send, screen, aggregate, commit."""
        self._apply_options(adapter)
        if self._screen:
            self._screen.begin(adapter.strategy)
        has_custom_phase = bool(adapter.custom_phase("train") or adapter.custom_phase("evaluate"))
        exchange = self._new_exchange(adapter)
        buffered = self._new_buffered(adapter, exchange, rounds)
        checkpointer = self._new_checkpointer(adapter, buffered, keeps_journal=has_custom_phase)
        phases = Phases(
            adapter,
            exchange,
            checkpointer,
            self._validator,
            partial(self._custom_phase, checkpointer),
        )
        run_round = partial(buffered.run, phases) if buffered else phases.run
        point = self._restore(adapter, checkpointer, rounds, adapter.begin)
        first = point.position.round + point.position.is_whole
        try:
            for number in self._numbers(first, rounds):
                with self._round(number, checkpointer, point):
                    run_round(number, point)
                    self.selector.warn_of_unused_data(is_last_round=number == rounds)
                point = Restored(Position(0, number))
        except UmbelError:
            raise
        except (Exception, SystemExit):
            if phases.has_trained or point.position.round:
                self.on_early_stop(adapter.arrays)
            if buffered:
                buffered.close()
            raise
        self._tracker.residuals.end_loop(adapter.arrays)
        if buffered:
            buffered.close()

    def resumable(self, state: OwnLoopState, rounds: int) -> Iterator[int]:
        """Yield the numbers of the rounds that the app's own loop has yet to run."""
        refuse_without_loop(self._options.strategy_flags)
        if checkpointer := self._new_checkpointer(state, None, keeps_journal=True):
            checkpointer.codec.always_save(state.shared_with_nodes)
        point = self._restore(state, checkpointer, rounds, lambda: None)
        for number in self._numbers(point.position.round + 1, rounds):
            with self._round(number, checkpointer, point):
                self._network.begin_phase(0)
                with self._custom_phase(checkpointer, "train", number, point):
                    yield number
                if self._validator and state.arrays:
                    self._validator.check(state.arrays)
            point = Restored(Position(0, number))
        self._tracker.residuals.end_loop(state.arrays)

    def _apply_options(self, adapter: ServerAdapter) -> None:
        """Set the strategy's number of clients, and refuse the flags that do not suit the app."""
        check_options(adapter.strategy, self._options, self._tracker)
        if scheme := self._options.compression:
            check_compression(adapter.strategy, scheme, self._tracker)
        if count := self._options.clients_per_round:
            set_train_count(adapter.strategy, count)
        if not adapter.takes_cutoff:
            refuse_cutoffs(self._options)

    def _numbers(self, first: int, last: int) -> Iterator[int]:
        """The numbers of a loop's rounds, up to the one that meets the target."""
        for number in range(first, last + 1):
            is_half_done = self._tracker.is_looping  # as restored from a checkpoint
            if not (is_half_done or self._target.allows_round()):
                return
            yield number

    def _restore(
        self,
        state: LoopState,
        checkpointer: Checkpointer | None,
        rounds: int,
        begin: Callable[[], None],
    ) -> Restored:
        """Go to a loop's last checkpoint, or if it has none, `begin` it."""
        self._target.begin_loop()
        self._tracker.expect(rounds)
        self.placement.handover_bytes = partial(_handover_bytes, state)
        if checkpointer:
            checkpointer.make_extensible(rounds)
        if not (point := checkpointer and checkpointer.restore(rounds)):
            begin()
            self._tracker.residuals.begin_loop(state.arrays)
        if self._validator:
            self._validator.start_from(state.arrays)
        return point or Restored(Position(0, 0))

    @contextmanager
    def _round(
        self, number: int, checkpointer: Checkpointer | None, point: Restored
    ) -> Iterator[None]:
        """One round. The aggregator's role moves only before anything of a round has been sent."""
        commit = partial(checkpointer.commit_round, number) if checkpointer else None
        with self._tracker.round(commit):
            if point.position.is_whole and point.outgoing is None and point.journal is None:
                self.placement.review()
            yield

    @contextmanager
    def _custom_phase(
        self,
        checkpointer: Checkpointer | None,
        phase: Phase,
        number: int,
        point: Restored,
        *,
        is_secure: bool = False,
    ) -> Iterator[Journal]:
        """Run the app's own code for a phase, so that a new aggregator could run it again."""
        journal = Journal()
        if checkpointer and self._network.clients_outlive_server:
            if phase == "train" and not checkpointer.has_last:
                checkpointer.commit_before_training(number)
            journal = self._new_journal(checkpointer.commit_journal, point.journal, is_secure)
        deadline = self._options.deadline
        with self._grid.custom_phase(
            journal, deadline if isinstance(deadline, float) else math.inf
        ):
            yield journal

    def _new_journal(
        self, commit: Callable[[Entries], None], earlier: Entries | None, is_secure: bool
    ) -> Journal:
        return SecureJournal(commit) if is_secure else ReplayJournal(self._network, commit, earlier)

    def _new_exchange(self, adapter: ServerAdapter) -> PhaseExchange:
        may_buffer = self._network.is_timed and not self._options.excludes_buffer
        return PhaseExchange(
            grid=adapter.grid,
            send_phase=self._grid.send_phase,
            timeout=adapter.timeout,
            network=self._network,
            selector=self.selector,
            tracker=self._tracker,
            screen=self._screen,
            noisy_replies=getattr(central_privacy(adapter.strategy), "num_sampled_clients", None),
            needs_utility=self._options.select == "utility",
            buffer_check=BufferCheck(adapter, self._grid, self._tracker) if may_buffer else None,
        )

    def _new_buffered(
        self, adapter: ServerAdapter, exchange: PhaseExchange, rounds: int
    ) -> BufferedPhases | None:
        if not (size := self._options.buffer):
            return None
        check_server(adapter, self._grid, size, self._tracker)
        collector = self._grid.new_collector(self._client_states)
        return BufferedPhases(self._options, adapter, exchange, collector, rounds)

    def _new_checkpointer(
        self, state: LoopState, buffered: BufferedPhases | None, *, keeps_journal: bool
    ) -> Checkpointer | None:
        if not self._checkpoints:
            return None
        parts: dict[str, Checkpointed] = {
            "selector": self.selector,
            "placement": self.placement,
            "network": self._network,
        }
        if self._screen:
            parts["screen"] = self._screen
        if buffered:
            parts[BUFFER] = buffered
        # An object's path begins with the first root that leads to it, so the order is fixed.
        first = {name: root for name, root in state.roots.items() if name == "strategy"}
        return Checkpointer(
            self._checkpoints,
            next(self._calls),
            state,
            {**first, "context.state": self._server_state, **state.roots},
            parts,
            self._client_states,
            self._grid,
            self._tracker,
            keeps_last=keeps_journal and self._network.clients_outlive_server,
            collector=buffered.collector if buffered else None,
        )


def _handover_bytes(state: LoopState) -> int:
    """The size of the weights and of the strategy's state, without what the app makes anew."""
    strategy = {"strategy": state.roots.get("strategy")}
    return sum(map(len, StateCodec(strategy).save({"arrays": state.arrays, **strategy}).parts))
