"""Finds the variables in which an app's code keeps state: in closures, modules and classes.

A checkpoint stores each variable under the name that it gets here, so these names must not change.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from umbel.flower.app.modules import is_own_module
from umbel.flower.codec.serializers import name_of


class Variable(NamedTuple):
    """Reads and writes one variable. `get` raises `KeyError` or `ValueError` while it is unset."""

    get: Callable[[], object]
    set: Callable[[object], None]


def variables_of(objects: Iterable[object]) -> dict[str, Variable]:
    """Return the variables that these functions and classes use directly, not through calls."""
    found: dict[str, Variable] = {}
    for item in objects:
        owned = dict(_variables(item))
        # Closures from one factory share their names, but not their cells.
        has_name_clash = (
            isinstance(item, types.FunctionType | functools.partial) and owned.keys() & found
        )
        suffix = f" {len(found)}" if has_name_clash else ""
        found |= {name + suffix: variable for name, variable in owned.items()}
    return found


def indirect_variables_of(known: Mapping[str, Variable]) -> dict[str, Variable]:
    """Return the further variables that the functions, classes and modules in `known` can reach."""
    found, pending, seen = dict(known), list(known.values()), {}
    for variable in pending:
        with suppress(KeyError, ValueError):
            value = variable.get()
            is_code = isinstance(
                value, types.FunctionType | functools.partial | types.ModuleType | type
            )
            if id(code := value if is_code else type(value)) not in seen:
                seen[id(code)] = code
                new = {name: v for name, v in _reachable(code) if name not in found}
                found |= new
                pending += new.values()
    return {name: variable for name, variable in found.items() if name not in known}


def _reachable(code: object) -> Iterator[tuple[str, Variable]]:
    """Yield the variables that a function or a class uses, or all those of an app's module."""
    if isinstance(code, types.ModuleType) and is_own_module(code.__name__):
        for name in (name for name in list(vars(code)) if not name.startswith("__")):
            yield f"{code.__name__}:{name}", _attribute(code, name)
    yield from _variables(code)


def _variables(item: object) -> Iterator[tuple[str, Variable]]:
    """Yield the variables that a function, a partial or a class of the app uses directly."""
    if isinstance(item, functools.partial):
        yield from _variables(item.func)
        arguments = {"": item.args, **item.keywords}
        yield f"the arguments of {name_of(item.func)}", Variable(lambda: arguments, lambda _: None)
    elif isinstance(item, types.FunctionType) and is_own_module(item.__module__):
        yield from _of_function(item)
    elif isinstance(item, type):
        for kind in (kind for kind in item.__mro__ if is_own_module(kind.__module__)):
            for name, member in vars(kind).items():
                if isinstance(member, types.FunctionType):
                    yield from _variables(member)
                elif not (name.startswith(("__", "_abc")) or hasattr(type(member), "__get__")):
                    yield f"{name_of(kind)}.{name}", _attribute(kind, name)


def _of_function(function: types.FunctionType) -> Iterator[tuple[str, Variable]]:
    """Yield the cells of a function's closure, and the globals that its code names."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        get = functools.partial(getattr, cell, "cell_contents")
        yield (
            f"{name_of(function)}.{name}",
            Variable(get, functools.partial(setattr, cell, "cell_contents")),
        )
    if (module := sys.modules.get(function.__module__)) and vars(module) is function.__globals__:
        for name in filter(vars(module).__contains__, _names_in(code)):
            yield f"{module.__name__}:{name}", _attribute(module, name)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _attribute(owner: Any, name: str) -> Variable:
    return Variable(lambda: vars(owner)[name], functools.partial(setattr, owner, name))
