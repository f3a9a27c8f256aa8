"""Finds the settings that an app keeps in plain variables, so that they can be compared."""

import argparse
import dataclasses
import dis
import hashlib
import json
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from umbel.flower.app.modules import is_own_module
from umbel.flower.app.project import RunConfig, Value

_MAX_ITEMS = 100


def settings_of_functions(functions: Iterable[types.FunctionType]) -> RunConfig:
    """The numbers and texts that these functions read from globals and closures, and never set.

    A text is given as its hash, since it may be a password.
    """
    read: dict[str, object] = {}
    stored: set[str] = set()
    for function in functions:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # it is not set yet
                read[name] = cell.cell_contents
        for step in _instructions(function.__code__):
            if step.opname == "LOAD_GLOBAL":
                read[step.argval] = function.__globals__.get(step.argval)
            elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                stored.add(step.argval)
    return {
        name: _hash_of(value) if isinstance(value, str) else value
        for name, value in read.items()
        if isinstance(value, Value) and name not in stored
    }


def settings_of_modules() -> dict[str, str]:
    """The small, plain values at the top of the user's imported modules, as JSON."""
    settings = {}
    for module in [
        name for name in list(sys.modules) if name != "__main__" and is_own_module(name)
    ]:
        for name, value in list(getattr(sys.modules[module], "__dict__", {}).items()):
            is_long = isinstance(value, dict | list | tuple) and len(value) > _MAX_ITEMS
            if not (is_long or name.startswith("__")):
                with suppress(TypeError, ValueError, RecursionError):
                    settings[f"{module}.{name}"] = json.dumps(value, default=_fields_of)
    return settings


def _hash_of(text: str) -> str:
    return f"text {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def _fields_of(value: Any) -> dict[str, object]:
    is_namespace = isinstance(value, types.SimpleNamespace | argparse.Namespace)
    if is_namespace or dataclasses.is_dataclass(type(value)):
        return dict(vars(value))
    raise TypeError
