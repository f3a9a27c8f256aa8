"""Runs a ServerApp with Umbel's parts in place of Flower's, wherever its clients are."""

from collections.abc import Callable
from functools import partial

from flwr.app import ArrayRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Result

from umbel.errors import RunError, UmbelError
from umbel.flower.arrays import install_fast_arrays
from umbel.flower.dicts import install_fast_dicts
from umbel.flower.identity import act_as, server_context
from umbel.flower.legacy import install_legacy, weights_in_state
from umbel.flower.loading import app_traceback, configure_logging
from umbel.flower.project import Project
from umbel.flower.seam import install_seam
from umbel.flower.spill import install_spilled_arrays
from umbel.flower.strategies import watch_for_local_privacy
from umbel.flower.waiting import refuse_waits_for_more_than
from umbel.flower.weights import snapshot
from umbel.rounds.rules import Rules
from umbel.rounds.screening import legacy_sieve
from umbel.rounds.tracker import RoundTracker


class Stage:
    """One run of a ServerApp. It changes Flower for the whole process."""

    def __init__(self, project: Project, rules: Rules, tracker: RoundTracker) -> None:
        self.context = server_context(project)
        self.trained: ArrayRecord | None = None
        """What the last of Flower's loops that the app ran has returned."""
        self._rules = rules
        self._tracker = tracker

    def adapt_flower(
        self,
        start: Callable[..., Result],
        most_nodes: int,
        await_nodes: Callable[[int], object],
        *,
        verbose: bool,
    ) -> None:
        """Call this before the app is imported, since it may take its own references."""
        sieve_for = partial(legacy_sieve, tracker=self._tracker, is_on=self._rules.screening)
        install_seam(start, self._keep)
        install_legacy(self._tracker, self._keep, sieve_for)
        install_fast_arrays()
        install_fast_dicts()
        install_spilled_arrays()
        watch_for_local_privacy()
        refuse_waits_for_more_than(most_nodes, await_nodes)
        configure_logging(verbose=verbose)
        act_as(self.context.node_id)

    def play(self, server_app: ServerApp, grid: Grid) -> None:
        """Run the app to its end."""
        try:
            server_app(grid, self.context)
        except UmbelError:
            raise
        except (Exception, SystemExit) as error:
            if not (isinstance(error, SystemExit) and not error.code):
                raise RunError(f"the ServerApp failed:\n{app_traceback(error)}") from None
        self._tracker.finish()

    def result(self) -> ArrayRecord | None:
        """The final weights, if the app left any. A run that trained nothing is an error."""
        tracker = self._tracker
        if failure := tracker.total_failure():
            raise RunError(f"every client failed: {failure}")
        if self._rules.loop_flags and not tracker.has_looped:
            flags = " and ".join(self._rules.loop_flags)
            tracker.notify(f"the app never called Strategy.start, so {flags} changed nothing")
        return weights_in_state(self.context) if self.trained is None else self.trained

    def _keep(self, arrays: ArrayRecord) -> None:
        self._tracker.raise_if_aborted()
        self.trained = snapshot(arrays)  # the app may go on to empty the record
