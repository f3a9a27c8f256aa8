"""The errors that Umbel raises on purpose."""

import re

RESUMABLE = "resumable_run"
"""The name of an attribute on the exception that ended a resumable run. It holds the folder."""

_LONG_LINE = re.compile(r"^(.{1000}).{100,}(.{500})$", re.MULTILINE)


class UmbelError(Exception):
    """An error whose message names the cause and says what to do."""


class InputError(UmbelError):
    """A file or a setting is wrong. The command exits with status 2."""

    def __init__(self, message: str) -> None:
        # Cut the middle out of a very long line: a quoted key or value can be as long as its file.
        super().__init__(_LONG_LINE.sub(r"\1 ... \2", message))


class PrivacyError(InputError):
    """What was asked would spend more of a privacy budget, and has not been confirmed."""


class RunError(UmbelError):
    """The run failed. The command exits with status 1."""


class RuinedError(RunError):
    """Training has diverged, or no round has ever succeeded. Resuming the run would not help."""


class DivergedError(RuinedError):
    """The model, or every update of it, has become NaN or infinite."""


class ClientRaisedError(RunError):
    """Under `--debug`, a client has raised an exception. The traceback ends in the client."""


class DiskError(RunError):
    """A file could not be written."""
