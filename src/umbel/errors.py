"""The errors that Umbel raises on purpose."""


class UmbelError(Exception):
    """An error whose message names the cause and says what to do."""


class InputError(UmbelError):
    """A file or a setting is wrong. The command exits with status 2."""


class RunError(UmbelError):
    """The run failed. The command exits with status 1."""
