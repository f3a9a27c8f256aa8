"""Writes the `umbel cocoa` or `umbel simulate` command that follows a plan."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping

from umbel.files import File
from umbel.planning.scenario import flag_of

_WITHOUT_NEGATION = {"skip_broken_rows"}


def cocoa_command_line(data: File, settings: Mapping[str, object]) -> str:
    """Return the command for these keywords of `train_cocoa`, quoted for a POSIX shell."""
    return _command_line("cocoa", data, settings)


def simulate_command_line(
    app: File, run_config: Mapping[str, object], settings: Mapping[str, object]
) -> str:
    """Return the command for these keywords of `simulate`, quoted for a POSIX shell."""
    pairs = " ".join(f"{key}={_toml_value(value)}" for key, value in run_config.items())
    return _command_line("simulate", app, {"run_config": pairs or None, **settings})


def _toml_value(value: object) -> str:
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _command_line(command: str, file: File, settings: Mapping[str, object]) -> str:
    path = os.fspath(file)
    words = (word for key, value in settings.items() for word in _words(key, value))
    return shlex.join(["umbel", command, f"./{path}" if path.startswith("-") else path, *words])


def _words(key: str, value: object) -> Iterator[str]:
    if value is True:
        yield flag_of(key)
    elif value is False:
        if key not in _WITHOUT_NEGATION:
            yield flag_of(f"no_{key}")
    elif value is not None:
        for item in value if isinstance(value, list | tuple) else [value]:
            yield from (flag_of(key), str(item))
