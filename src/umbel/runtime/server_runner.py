"""Runs a ServerApp with Umbel's round loop and Grid, in the simulator or on a cluster."""

import secrets
from collections.abc import Callable, Iterator
from functools import cached_property
from types import FrameType
from typing import Any

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from umbel.errors import DivergedError, InputError, RuinedError, RunError, UmbelError
from umbel.flower.adapter import ServerAdapter
from umbel.flower.app.identity import act_as, server_context
from umbel.flower.app.loading import app_traceback, load_function, load_server_app
from umbel.flower.app.project import Project
from umbel.flower.app.seeding import uses_system_entropy
from umbel.flower.codec.weights import snapshot, weights_in_state
from umbel.flower.patches.aggregation.interface import NothingToAverageError
from umbel.rounds.client_states import ClientStates
from umbel.rounds.loop import RoundLoop
from umbel.rounds.message_api import StrategyAdapter
from umbel.rounds.network import Network
from umbel.rounds.options import RoundOptions
from umbel.rounds.own_loop_state import OwnLoopState
from umbel.rounds.resumable import engines
from umbel.rounds.ruin import NO_SCREENING_HINT, ModelValidator
from umbel.rounds.screening.screen import Screen
from umbel.rounds.stopping import TargetStop
from umbel.rounds.tracker import RoundTracker
from umbel.runs.checkpoints import Checkpoints
from umbel.runtime.grid import UmbelGrid
from umbel.runtime.hooks import Hooks, install_hooks
from umbel.runtime.speedups import CompressionCheck


class ServerRunner:
    """One run of a ServerApp: `patch_flower`, `load`, `run`, and then `result`.

    Args:
        project: The app.
        options: How its rounds are run.
        seed: The seed of client selection, unless the process uses the system's entropy.
        network: The way to its clients.
        tracker: Where its rounds are recorded.
    """

    def __init__(
        self,
        project: Project,
        options: RoundOptions,
        seed: int,
        network: Network,
        tracker: RoundTracker,
    ) -> None:
        self.context = server_context(project)
        tracker.own_metrics.context = self.context
        self.trained: ArrayRecord | None = None
        """The weights that `Strategy.start` or the legacy server has last returned."""
        self.screen = Screen(tracker) if options.screening else None
        self.validator = ModelValidator(tracker) if options.screening else None
        self.target = TargetStop(options.target, tracker)
        self._is_past_target = False
        """Whether a loop has begun after the target was met. It trains no weights to keep."""
        self._is_resumable_last = False
        self._project = project
        self._options = options
        self._seed = seed
        self._network = network
        self._tracker = tracker
        if network.is_timed and not options.compress:
            tracker.can_compress = CompressionCheck().accepts

    @cached_property
    def loop(self) -> RoundLoop:
        """The round loop. It is made at the app's first round, when its privacy is known."""
        loop = RoundLoop(
            self._options,
            secrets.randbits(63) if uses_system_entropy() else self._seed,
            self._network,
            self._grid,
            self._tracker,
            self._checkpoints,
            self._client_states,
            self.context.state,
            self.screen,
            self.validator,
            self.target,
        )
        loop.selector.score, loop.on_early_stop = self._score, self._keep
        return loop

    def patch_flower(
        self,
        before_start: Callable[[object], object],
        max_nodes: int,
        await_nodes: Callable[[int], object],
        *,
        verbose: bool,
    ) -> None:
        """Have Flower call this runner, in the whole process, before the app is imported.

        A later runner takes over from this one, as when a script runs several simulations.

        Args:
            before_start: Is given each strategy that the app starts, or None for `resumable`.
            max_nodes: A strategy that waits for more nodes than this gets an error.
            await_nodes: Returns when a given number of nodes are online.
            verbose: Whether to show Flower's own log.
        """

        def start(strategy: Strategy, /, *args: Any, **kwargs: Any) -> Result:
            adapter = StrategyAdapter(self._tracker, strategy, *args, **kwargs)
            run_rounds(adapter, adapter.rounds)
            if self._is_past_target:  # an app may hand each call's weights to the next
                adapter.result.arrays = adapter.arrays
            return adapter.result

        def run_rounds(adapter: ServerAdapter, rounds: int) -> None:
            before_start(adapter.strategy)
            self._is_past_target = bool(self.target.reached)
            self.loop.run(adapter, rounds)

        def resumable(
            context: Context, frame: FrameType | None, rounds: int, is_wrapped: bool
        ) -> Iterator[int]:
            before_start(None)
            self._is_resumable_last |= not self.target.reached
            state = OwnLoopState(context, frame, self._network.clients, is_wrapped=is_wrapped)
            return self.loop.resumable(state, rounds)

        def wait_for(count: int) -> None:
            if count > max_nodes:
                raise InputError(
                    f"the strategy needs {count:,} nodes, but --clients is {max_nodes:,}; "
                    "raise --clients, or lower the strategy's minimum"
                )
            await_nodes(count)

        engines[:] = [resumable]
        hooks = Hooks(
            start, run_rounds, self._check, self._keep, wait_for, self._tracker, self.screen
        )
        install_hooks(hooks, verbose=verbose)
        act_as(self.context.node_id)

    def load(self, server_app: Callable[[Grid, Context], object] | None = None) -> None:
        """Import the ServerApp, unless it is given, and the function that `--score` names."""
        project, score = self._project, self._options.score
        self._server_app = server_app or load_server_app(project)
        self._score = load_function(project, score, "--score") if score else None

    def run(
        self, grid: UmbelGrid, checkpoints: Checkpoints | None, client_states: ClientStates
    ) -> None:
        """Run the ServerApp to its end."""
        self._grid, self._checkpoints, self._client_states = grid, checkpoints, client_states
        grid.watchers = [watcher for watcher in (self.validator, self.screen) if watcher]
        try:
            self._server_app(grid, self.context)
        except NothingToAverageError as error:
            raise RunError(
                f"in round {self._tracker.number}, the app asked Flower for a mean, but {error}"
            ) from None
        except UmbelError:
            raise
        except (Exception, SystemExit) as error:
            if not (isinstance(error, SystemExit) and not error.code):
                raise RunError(f"the ServerApp failed:\n{app_traceback(error)}") from None
        finally:
            if self.validator and self.validator.error:  # even if the app has caught it
                raise self.validator.error from None
        if self.screen:
            self.screen.warn_of_used_outliers()
        self._tracker.finish()
        self.target.end_run()
        if grid.undelivered_training and not self._tracker.health.has_sent_training:
            raise RunError(f"nothing was trained: {grid.undelivered_training}")

    def result(self) -> ArrayRecord | None:
        """The final weights, if the app left any.

        Raises:
            RuinedError: They are ruined, or nothing was trained.
        """
        tracker = self._tracker
        since = self.screen and self.screen.diverged_since
        if failure := tracker.total_failure():
            raise (DivergedError if since else RuinedError)(failure)
        if since:
            raise DivergedError(
                f"training has diverged: from round {since} on, every update held NaN or infinity. "
                f"The likely cause is a learning rate that is too high. {NO_SCREENING_HINT}"
            )
        if self._options.strategy_flags and not tracker.has_looped:
            flags = " and ".join(self._options.strategy_flags)
            tracker.notify(f"the app ran no rounds of a strategy, so {flags} changed nothing")
        weights = weights_in_state(self.context)
        if weights and (self.trained is None or self._is_resumable_last):
            self._check(weights)
            return weights
        return self.trained

    @property
    def last_good(self) -> ArrayRecord | None:
        """The last model that was not ruined, if any has been seen and anything was trained."""
        return (
            self.validator.last_good
            if self.validator and not self._tracker.total_failure()
            else None
        )

    def _check(self, arrays: ArrayRecord) -> None:
        if self.validator:
            self.validator.check(arrays)

    def _keep(self, arrays: ArrayRecord) -> None:
        self._tracker.raise_if_aborted()
        if self._is_past_target:
            return
        if arrays:
            self._check(arrays)
        self._is_resumable_last = False
        self.trained = snapshot(arrays)  # the app may go on to empty the record
