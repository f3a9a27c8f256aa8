"""Counts the Python that a call executes. Unlike its time, that is the same in every run.

A sweep's pilot asks for this, to tell settings that do the same work from those that do not.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from umbel.flower.app.loading import is_apps_own
from umbel.flower.calls import Call

COUNTS_VARIABLE = "UMBEL_LINE_COUNTS"

_Result = TypeVar("_Result")


def counting_lines(
    answer: Callable[[], _Result], call: Call, app_directory: Path
) -> Callable[[], _Result]:
    """Make `answer` log its count, if the environment names a file for that."""
    if not (log := os.environ.get(COUNTS_VARIABLE)):
        return answer

    def answer_and_log() -> _Result:
        counter, before = _LineCounter(app_directory), sys.gettrace()
        sys.settrace(counter.on_call)
        try:
            return answer()
        finally:
            sys.settrace(before)
            with Path(log).open("a", encoding="utf-8") as file:
                file.write(json.dumps([call.message_type, call.client, counter.count]) + "\n")

    return answer_and_log


class _LineCounter:
    """Counts each line of the app's own files, and each Python function called below one."""

    def __init__(self, app_directory: Path) -> None:
        self.count = 0
        self._directory = app_directory
        self._own_frames = 0

    def on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        if is_apps_own(frame.f_code.co_filename, self._directory):
            self._own_frames += 1
            return self._on_own_event
        self.count += bool(self._own_frames)
        return None

    def _on_own_event(self, _frame: FrameType, event: str, _argument: object) -> Any:
        self.count += event == "line"
        self._own_frames -= event == "return"
        return self._on_own_event
