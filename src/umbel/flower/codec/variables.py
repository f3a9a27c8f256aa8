"""The variables that an app's code keeps beside its objects: in closures, modules and classes."""

import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from umbel.flower.codec.serializers import is_own_module, name_of


class Variable(NamedTuple):
    """`get` raises `KeyError` or `ValueError` while it has no value."""

    get: Callable[[], object]
    set: Callable[[object], None]


def variables_of(objects: Iterable[object]) -> dict[str, Variable]:
    """Those that these functions and classes use themselves. Calls are not followed."""
    found: dict[str, Variable] = {}
    for item in objects:
        owned = dict(_variables(item))
        # Closures from one factory share their names, but not their cells.
        is_twin = isinstance(item, types.FunctionType | functools.partial) and owned.keys() & found
        suffix = f" {len(found)}" if is_twin else ""
        found |= {name + suffix: variable for name, variable in owned.items()}
    return found


def variables_behind(known: Mapping[str, Variable]) -> dict[str, Variable]:
    """The further ones that code can reach through the app's functions, classes and modules."""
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
    if isinstance(code, types.ModuleType) and is_own_module(code.__name__):
        for name in (name for name in list(vars(code)) if not name.startswith("__")):
            yield f"{code.__name__}:{name}", _attribute(code, name)
    yield from _variables(code)


def _variables(item: object) -> Iterator[tuple[str, Variable]]:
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
