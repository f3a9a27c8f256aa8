"""The errors that Umbel raises on purpose."""

import re

RESUMABLE = "resumable_run"
"""The attribute, on whatever ended a run, that holds its folder if the run can be resumed."""

_LONG_LINE = re.compile(r"^(.{1000}).{100,}(.{500})$", re.MULTILINE)


class UmbelError(Exception):
    """An error whose message names the cause and says what to do."""


class InputError(UmbelError):
    """A file or a setting is wrong. The command exits with status 2."""

    def __init__(self, message: str) -> None:
        # A message may quote a key or a value, which may be as long as its file.
        super().__init__(_LONG_LINE.sub(r"\1 ... \2", message))


class RunError(UmbelError):
    """The run failed. The command exits with status 1."""


class RuinedError(RunError):
    """Training has ruined the model, or has never succeeded. Resuming would not mend that."""


class DiskError(RunError):
    """A file could not be written."""
