"""What a node prints on a terminal. `node_log.py` has what it prints elsewhere."""

from umbel.cli.simulate.display import Display
from umbel.runs.events import Failure, Notice, Start
from umbel.units import format_count


class NodeDisplay(Display):
    """Prints a line for each round that the node learns of, and for each change in the cluster."""

    more_failures = "further failures are in events.jsonl, in the aggregator's folder"

    def started(self, start: Start) -> None:
        """Print the app's name and the size of the cluster."""
        self.say(
            f"Running {start.app} in a cluster of {format_count(start.clients, 'node')}", "bold"
        )

    def noticed(self, notice: Notice) -> None:
        """Show a notice."""
        if notice.is_warning:
            super().noticed(notice)
        else:
            self.say(notice.text, "cyan")

    def client_failed(self, failure: Failure) -> None:
        """Show a failure. A real device that drops out gets a line, unlike a simulated one."""
        if failure.cause == "dropout":
            self.say(f"round {failure.round}: {failure.reason}", "yellow")
        elif failure.traceback:
            self.say(f"round {failure.round}: {failure.reason}", "red")
            self.say(failure.traceback)
        else:
            super().client_failed(failure)
