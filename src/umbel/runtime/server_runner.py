"""Runs a ServerApp with Umbel's parts in place of Flower's, wherever its clients are."""

from collections.abc import Callable

from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Result

from umbel.errors import RuinedError, RunError, UmbelError
from umbel.flower.app.identity import act_as, server_context
from umbel.flower.app.loading import app_traceback, configure_logging
from umbel.flower.app.project import Project
from umbel.flower.app.strategies import watch_for_local_privacy
from umbel.flower.codec.spill import install_spilled_arrays
from umbel.flower.codec.weights import snapshot
from umbel.flower.patches.aggregation.install import guard_aggregation
from umbel.flower.patches.aggregation.intake import NothingToAverageError
from umbel.flower.patches.arrays import install_fast_arrays
from umbel.flower.patches.clipping import allow_zero_updates
from umbel.flower.patches.legacy_server import install_legacy, weights_in_state
from umbel.flower.patches.records import install_fast_dicts
from umbel.flower.patches.strategy_start import patch_strategy_start
from umbel.flower.patches.waiting import refuse_waits_for_more_than
from umbel.rounds.options import Rules
from umbel.rounds.ruin import GO_ON, ModelWatch
from umbel.rounds.screening.screen import Screen
from umbel.rounds.tracker import RoundTracker
from umbel.runtime.grid import UmbelGrid


class ServerRunner:
    """One run of a ServerApp. It changes Flower for the whole process."""

    def __init__(self, project: Project, rules: Rules, tracker: RoundTracker) -> None:
        self.context = server_context(project)
        self.trained: ArrayRecord | None = None
        """What the last of Flower's loops that the app ran has returned."""
        self.screen = Screen(tracker) if rules.screening else None
        self.watch = ModelWatch(tracker) if rules.screening else None
        self._rules = rules
        self._tracker = tracker

    def adapt_flower(
        self,
        start: Callable[..., Result],
        max_nodes: int,
        await_nodes: Callable[[int], object],
        *,
        verbose: bool,
    ) -> None:
        """Call this before the app is imported, since it may take its own references."""
        patch_strategy_start(start, self._keep)
        install_legacy(self._tracker, self.screen, self._check, self._keep)
        if self.screen:
            guard_aggregation(self.screen)
        allow_zero_updates()
        install_fast_arrays()
        install_fast_dicts()
        install_spilled_arrays()
        watch_for_local_privacy()
        refuse_waits_for_more_than(max_nodes, await_nodes)
        configure_logging(verbose=verbose)
        act_as(self.context.node_id)

    def play(self, server_app: ServerApp, grid: UmbelGrid) -> None:
        """Run the app to its end."""
        grid.watchers = [watcher for watcher in (self.watch, self.screen) if watcher]
        try:
            server_app(grid, self.context)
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
            if self.watch and self.watch.error:  # whatever the app has made of it
                raise self.watch.error from None
        if self.screen:
            self.screen.name_used_outliers()
        self._tracker.finish()
        if grid.undelivered_training and not self._tracker.has_sent_training:
            raise RunError(f"nothing was trained: {grid.undelivered_training}")

    def result(self) -> ArrayRecord | None:
        """The final weights, if the app left any.

        Raises:
            RuinedError: They are ruined, or nothing was trained.
        """
        tracker = self._tracker
        if failure := tracker.total_failure():
            raise RuinedError(failure)
        if self.screen and (since := self.screen.diverged_since):
            raise RuinedError(
                f"training has diverged: from round {since} on, every update held NaN or infinity. "
                f"The likely cause is a learning rate that is too high. {GO_ON}"
            )
        if self._rules.loop_flags and not tracker.has_looped:
            flags = " and ".join(self._rules.loop_flags)
            tracker.notify(f"the app never called Strategy.start, so {flags} changed nothing")
        weights = weights_in_state(self.context) if self.trained is None else self.trained
        if weights and self.trained is None:
            self._check(weights)
        return weights

    @property
    def last_good(self) -> ArrayRecord | None:
        """The last model that was not ruined, if any has been seen and anything was trained."""
        return self.watch.last_good if self.watch and not self._tracker.total_failure() else None

    def _check(self, arrays: ArrayRecord) -> None:
        if self.watch:
            self.watch.check(arrays)

    def _keep(self, arrays: ArrayRecord) -> None:
        self._tracker.raise_if_aborted()
        if arrays:
            self._check(arrays)
        self.trained = snapshot(arrays)  # the app may go on to empty the record
