"""Measures how long this machine takes to train on one example. The run folder keeps that."""

import json
import math
import statistics
from collections.abc import Callable

from flwr.app import Message

from umbel.errors import InputError
from umbel.files import RECORD
from umbel.flower.codec.content import examples_in
from umbel.flower.codec.legacy import is_key_exchange
from umbel.formats import read_json
from umbel.rounds.statistics import category
from umbel.runs.disk import write_atomically
from umbel.runs.folder import RunFolder
from umbel.units import format_seconds

WORK = {"train": 1.0, "evaluate": 1 / 3}  # a backward pass costs about two forward ones
_GUESSED_SECONDS = 1e-3


class Calibration:
    """The median CPU time for an example, over the calls that end before it is first needed."""

    def __init__(
        self,
        folder: RunFolder,
        given_seconds: float | None,
        announce: Callable[[str], None],
        factors: tuple[float | None, float | None] = (None, None),
    ) -> None:
        self.train_factor, self.evaluate_factor = (factor or 1.0 for factor in factors)
        """How many times as long as the fleet says this run takes for an example."""
        self.examples_key = "num-examples"
        """The metric by which the strategy weighs replies."""
        self._path = folder.calibration_path
        self._announce = announce
        self._samples: list[float] = []
        self._seconds = read_calibration(folder) if given_seconds is None else given_seconds

    @property
    def is_fixed(self) -> bool:
        """Whether the time for an example has been given or measured."""
        return self._seconds is not None

    def work_in(self, reply: Message) -> float:
        """How much a call has computed, in training examples. An evaluated one counts for less."""
        share = WORK.get(category(reply.metadata.message_type))
        if not share or not reply.has_content() or is_key_exchange(reply.content):
            return 0.0
        if (examples := examples_in(reply.content, self.examples_key)) is None:
            self._announce(f'a reply without "{self.examples_key}" is timed as one example')
        return share * (1.0 if examples is None else examples)

    def examples_in(self, reply: Message) -> float:
        """How many examples a call is timed as having trained on or evaluated."""
        return (work := self.work_in(reply)) and work / WORK[category(reply.metadata.message_type)]

    def observe(self, reply: Message, cpu_seconds: float) -> None:
        """Add a call's CPU time to the samples, unless the time for an example is already fixed."""
        if self._seconds is None and (work := self.work_in(reply)):
            self._samples.append(cpu_seconds / work)

    def guess(self, *, has_begun: bool) -> float:
        """The time for an example once training `has_begun`, and before that a fixed guess.

        The guess is used even if the time is known. So a run that is given the time, or that is
        resumed, selects the same clients as the run that measured it.
        """
        return self._seconds if has_begun and self._seconds is not None else _GUESSED_SECONDS

    def seconds(self) -> float:
        """The time for an example. The first call of this method fixes it."""
        if self._seconds is None:
            self._seconds = float(f"{statistics.median(self._samples or [_GUESSED_SECONDS]):.2g}")
            write_atomically(
                self._path, [json.dumps({"example_seconds": self._seconds}).encode() + b"\n"]
            )
            figure = format_seconds(self._seconds)
            self._announce(
                f"this machine trains on an example in {figure}; to repeat this run's times, "
                f"give --example-time {figure.replace(' ', '')}"
            )
        return self._seconds


def read_calibration(folder: RunFolder) -> float | None:
    """The seconds for an example that a run folder holds, if it does."""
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
