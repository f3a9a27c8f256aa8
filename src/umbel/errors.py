"""The errors that Umbel raises on purpose."""

RESUMABLE = "resumable_run"
"""The attribute, on whatever ended a run, that holds its folder if the run can be resumed."""


class UmbelError(Exception):
    """An error whose message names the cause and says what to do."""


class InputError(UmbelError):
    """A file or a setting is wrong. The command exits with status 2."""


class RunError(UmbelError):
    """The run failed. The command exits with status 1."""


class RuinedError(RunError):
    """Training has ruined the model, or has never succeeded. Resuming would not mend that."""


class DiskError(RunError):
    """A file could not be written."""
