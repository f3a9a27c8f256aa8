"""How long this machine takes for one example. It is measured once, and the run folder keeps it."""

import json
import math
import statistics
from collections.abc import Callable

from flwr.app import Message

from umbel.errors import InputError
from umbel.files import RECORD, read_json
from umbel.flower.codec.content import examples_in
from umbel.rounds.statistics import category
from umbel.runs.disk import write_whole
from umbel.runs.folder import RunFolder
from umbel.units import format_seconds

WORK = {"train": 1.0, "evaluate": 1 / 3}  # a backward pass costs about two forward ones
_GUESSED_SECONDS = 1e-3


class Calibration:
    """The median CPU time for an example, over the first calls that have to be timed."""

    def __init__(
        self, folder: RunFolder, given_seconds: float | None, announce: Callable[[str], None]
    ) -> None:
        self.examples_key = "num-examples"
        """The metric by which the strategy weighs replies."""
        self._path = folder.calibration_path
        self._announce = announce
        self._samples: list[float] = []
        self._kept = read_calibration(folder) if given_seconds is None else given_seconds

    def work_in(self, reply: Message) -> float:
        """What a call computed, in examples trained."""
        share = WORK.get(category(reply.metadata.message_type))
        if not share or not reply.has_content():
            return 0.0
        if (examples := examples_in(reply.content, self.examples_key)) is None:
            self._announce(f'a reply without "{self.examples_key}" is timed as one example')
        return share * (1.0 if examples is None else examples)

    def observe(self, reply: Message, cpu_seconds: float) -> None:
        """Take in a call, unless the figure is settled."""
        if self._kept is None and (work := self.work_in(reply)):
            self._samples.append(cpu_seconds / work)

    def guess(self, *, has_begun: bool) -> float:
        """The figure, for a run that `has_begun` to charge it, and else a stand-in.

        The stand-in is used even if the figure is known, so that a run that is given the figure,
        or that is resumed, selects as the one that measured it did.
        """
        return self._kept if has_begun and self._kept is not None else _GUESSED_SECONDS

    def seconds(self) -> float:
        """The figure. The first call settles it."""
        if self._kept is None:
            self._kept = float(f"{statistics.median(self._samples or [_GUESSED_SECONDS]):.2g}")
            write_whole(self._path, [json.dumps({"example_seconds": self._kept}).encode() + b"\n"])
            figure = format_seconds(self._kept)
            self._announce(
                f"this machine trains on an example in {figure}; to repeat this run's times, "
                f"give --example-time {figure.replace(' ', '')}"
            )
        return self._kept


def read_calibration(folder: RunFolder) -> float | None:
    """The seconds for an example that a run has settled on, if it has."""
    path = folder.calibration_path
    if not path.exists():
        return None
    try:
        seconds = read_json(path, RECORD)["example_seconds"]
        if 0 <= seconds < math.inf:
            return float(seconds)
    except (ValueError, KeyError, TypeError, OverflowError):
        pass
    raise InputError(f"{path} is damaged; delete it, and the rest is timed by a new figure")
