"""How an order, or a fault, changes the run that a standing node takes part in."""

from contextlib import suppress
from dataclasses import dataclass

from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.options import NodeOptions
from umbel.cluster.state.manifest import ClusterManifest
from umbel.cluster.state.node_state import NodeState
from umbel.cluster.state.order import OrderFile, RunOrder
from umbel.cluster.state.records import RunEnding
from umbel.cluster.state.reporter import NodeReporter
from umbel.cluster.state.run_folder import NodeRunFolder
from umbel.errors import InputError
from umbel.flower.app.project import RunConfig
from umbel.runs.folder import RunFolder
from umbel.units import format_count, format_some


@dataclass(frozen=True)
class Standing:
    """A standing node under one order, or under its command line if there has been none."""

    orders: OrderFile
    order: RunOrder | None
    command_line: NodeOptions
    is_first: bool
    """Whether the process has begun with this order. Only then does --retry hold."""
    fault: str | None = None
    """Why the node cannot take part in the run. It then only waits for the next order."""

    @property
    def number(self) -> int:
        """The order's number, or 0."""
        return self.order.number if self.order else 0

    @property
    def first_config(self) -> RunConfig | None:
        """The run config before any extension, if the run has been extended."""
        return self.order.extension.first_config if self.order and self.order.extension else None

    def options(self) -> NodeOptions:
        """The command line's options, with the order's run and config."""
        if not (order := self.order):
            return self.command_line
        try:
            retry = self.is_first and self.command_line.retry
            return self.command_line.for_run(order.run, order.run_config, retry=retry)
        except InputError:
            if not self.fault:
                raise
            return self.command_line.for_run(order.run, None)

    def reopen(self, folder: NodeFolder) -> None:
        """If the order extends a run, have that run's folder forget that it has ended."""
        if not (self.order and (terms := self.order.extension)):
            return
        run_folder = NodeRunFolder(folder.path, self.order.run)
        if run_folder.is_private and not terms.is_privacy_confirmed:
            raise InputError(
                "its app uses differential privacy, and the order does not confirm more rounds"
            )
        view = run_folder.read_view()
        if not view or view.epoch > terms.ended_epoch:  # it has seen the extension begin
            return
        with suppress(InputError):  # a damaged log is no reason to stay out
            RunFolder(run_folder.path).rewind(terms.round, is_trained=False)
        changes: dict[str, object] = {"ending": None, "informed": ()}
        if view.round > terms.round:
            changes |= {"round": terms.round, "finished": None}
        run_folder.write_view(view.model_copy(update=changes), sync=True)

    def manifest(
        self, options: NodeOptions, run_folder: NodeRunFolder, reporter: NodeReporter
    ) -> ClusterManifest:
        """What the node runs. A run that is over stays what it was, even if the app has changed."""
        ours, view = ClusterManifest.of(options), run_folder.read_view()
        if not view:
            return ours
        ending, stored = view.ending, view.manifest.migrated_for(ours)
        starts_again = ending and ending.error and (options.retry or not ending.round)
        if not self.fault and (starts_again or not ending):
            return ours
        if not self.fault and (differences := ours.differences(stored, "in that run")):
            reporter.notice(f'the run "{options.run}" has ended, and {differences}')
        return stored.model_copy(update={"version": ours.version})

    def begin(self, state: NodeState, reporter: NodeReporter) -> None:
        """Let the other nodes and the user know which order this node follows, or why it cannot."""
        state.is_standing, state.fault = True, self.fault
        state.update(order=self.number)
        if self.fault:
            state.update(waiting=f"for a new order, unable to take part: {self.fault}")
            reporter.warn(
                f"this node cannot take part in the run: {self.fault}\n"
                "It stays, and waits for the next order. To try again, restart it."
            )
        elif self.order:
            reporter.notice(self._describe(self.order))

    def _describe(self, order: RunOrder) -> str:
        pairs = format_some([f"{key}={value!r}" for key, value in order.run_config.items()], 10)
        verb = "extends" if order.extension else "starts"
        text = f'order {order.number} {verb} the run "{order.run}"'
        text += f", with {pairs}" if pairs else ""
        return f"{text}; it overrides --run and --run-config" if self.is_first else text


def report_ending(ending: RunEnding, run_folder: NodeRunFolder, reporter: NodeReporter) -> None:
    """Tell the user what a node that exits would say."""
    run = f'the run "{run_folder.path.name}"'
    if ending.error:
        retry = "" if ending.is_final else "restart every node with --retry, or "
        reporter.warn(
            f"{run} has failed: on {ending.node}, {ending.error}\n"
            f"Mend the cause, and {retry}give `umbel cluster start` for a new run."
        )
    else:
        target = ", and has met its target" if ending.reached else ""
        reporter.notice(f"{run} is complete after {format_count(ending.round, 'round')}{target}")
    if ending.weights:
        reporter.notice(f"its weights are in {run_folder.weights}, SHA-256 {ending.weights[:16]}")
    reporter.notice("this node stays, and waits for an order")
