"""Finds the variables in which an app's code keeps state: in closures, modules and classes.

A checkpoint stores each variable under the name that it gets here, so these names must not change.
"""

import ctypes
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from umbel.flower.app.modules import is_own_module
from umbel.flower.codec.kinds import name_of


class Variable(NamedTuple):
    """Reads and writes one variable. `get` raises `KeyError` or `ValueError` while it is unset."""

    get: Callable[[], object]
    set: Callable[[object], None]


Named = Iterator[tuple[str, Variable]]


def constant(value: object) -> Variable:
    """A variable that is never set, and so is restored only by filling its value in place."""
    return Variable(lambda: value, lambda _: None)


def values_of(variables: Mapping[str, Variable]) -> dict[str, object]:
    """The values of those variables that are set."""
    values = {}
    for name, variable in variables.items():
        with suppress(KeyError, ValueError):
            values[name] = variable.get()
    return values


def variables_of(objects: Iterable[object]) -> dict[str, Variable]:
    """Return the variables that these functions and classes use themselves, not through calls."""
    found: dict[str, Variable] = {}
    further: dict[str, Variable] = {}
    for item in objects:
        owned = dict(_variables(item))
        # Closures from one factory share their names, but not their cells.
        has_name_clash = (
            isinstance(item, types.FunctionType | functools.partial) and owned.keys() & found
        )
        suffix = f" {len(found)}" if has_name_clash else ""
        found |= {name + suffix: variable for name, variable in owned.items()}
        further |= {name + suffix: variable for name, variable in _further_variables(item)}
    return found | {name: variable for name, variable in further.items() if name not in found}


def variables_of_module(name: str) -> dict[str, Variable]:
    """Return all variables of one of the app's modules."""
    names = (key for key in list(vars(sys.modules[name])) if not key.startswith("__"))
    return dict(_attributes(sys.modules[name], name, names))


def variables_of_frame(frame: types.FrameType, names: Container[str]) -> dict[str, Variable]:
    """Return these local variables of a running function."""
    code = frame.f_code

    def assign(name: str, value: object) -> None:
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):  # since then, `f_locals` writes through
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    return {
        f"{frame.f_globals['__name__']}:{code.co_qualname}.{name}": Variable(
            functools.partial(lambda key: frame.f_locals[key], name),
            functools.partial(assign, name),
        )
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        if name in names
    }


def globals_of_frame(frame: types.FrameType) -> dict[str, Variable]:
    """Return the variables of modules that a running function names."""
    code, scope = frame.f_code, frame.f_globals
    return dict([*_globals(code, scope), *_further_globals(code, scope)])


def _variables(item: object) -> Named:
    """Yield the cells, the globals and the class attributes that a piece of the app's code uses."""
    if isinstance(item, functools.partial):
        yield from _variables(item.func)
        yield f"the arguments of {name_of(item.func)}", constant({"": item.args, **item.keywords})
    elif isinstance(item, types.FunctionType) and _is_own(item):
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            get = functools.partial(getattr, cell, "cell_contents")
            assign = functools.partial(setattr, cell, "cell_contents")
            yield f"{name_of(item)}.{name}", Variable(get, assign)
        yield from _globals(item.__code__, item.__globals__)
    for kind in _own_classes(item):
        for name, member in vars(kind).items():
            if isinstance(member, types.FunctionType):
                yield from _variables(member)
            elif not (name.startswith(("__", "_abc")) or hasattr(type(member), "__get__")):
                yield f"{name_of(kind)}.{name}", _attribute(kind, name)


def _further_variables(item: object) -> Named:
    """Yield what `_variables` leaves out: what is not yet set, and the rarer places for state."""
    if isinstance(item, functools.partial):
        yield f"the function of a partial {name_of(item.func)}", constant(item.func)
    elif callable(item) and "__wrapped__" in getattr(item, "__dict__", ()):
        yield f"the undecorated {name_of(item)}", constant(vars(item)["__wrapped__"])
    if isinstance(item, types.FunctionType) and _is_own(item):
        yield from _further_globals(item.__code__, item.__globals__)
        if item.__defaults__ or item.__kwdefaults__:
            defaults = item.__defaults__, item.__kwdefaults__
            yield f"the defaults of {name_of(item)}", constant(defaults)
        yield f"the attributes of {name_of(item)}", constant(vars(item))
    for kind in _own_classes(item):
        for name, member in vars(kind).items():
            method = getattr(member, "__func__", None) or getattr(member, "fget", member)
            if callable(method) and hasattr(type(member), "__get__"):
                yield f"the method {name_of(kind)}.{name}", constant(method)
            if isinstance(method, types.FunctionType):
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                for stored in sorted(_names_in(code, "STORE_ATTR") - vars(kind).keys()):
                    yield f"{name_of(kind)}.{stored}", _attribute(kind, stored)


def _is_own(function: types.FunctionType) -> bool:
    return is_own_module(function.__globals__.get("__name__"))


def _own_classes(item: object) -> list[type]:
    bases = item.__mro__ if isinstance(item, type) else ()
    return [kind for kind in bases if is_own_module(kind.__module__)]


def _globals(code: types.CodeType, scope: dict[str, Any]) -> Named:
    if (module := sys.modules.get(scope["__name__"])) and vars(module) is scope:
        names = (name for part in _nested(code) for name in part.co_names if name in scope)
        yield from _attributes(module, module.__name__, names)


def _further_globals(code: types.CodeType, scope: dict[str, Any]) -> Named:
    """Yield the globals that the code creates, and what it names in the app's other modules."""
    if module := sys.modules.get(scope["__name__"]):
        yield from _attributes(module, module.__name__, sorted(_names_in(code, "STORE_GLOBAL")))
    names = dict.fromkeys(name for part in _nested(code) for name in part.co_names)
    package = scope.get("__package__")
    modules = [scope.get(name) for name in names]
    modules += [sys.modules.get(full) for name in names for full in (name, f"{package}.{name}")]
    seen = set()
    for other in modules:
        if isinstance(other, types.ModuleType) and other not in seen:
            seen.add(other)
            if is_own_module(other.__name__):
                stored = _names_in(code, "STORE_ATTR")
                used = [name for name in names if name in vars(other) or name in stored]
                modules += [vars(other).get(name) for name in used]
                yield from _attributes(other, other.__name__, used)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _nested(inner)


@functools.cache
def _names_in(code: types.CodeType, operation: str) -> set[str]:
    """The names that the code's instructions of one kind act on."""
    steps = (step for part in _nested(code) for step in dis.get_instructions(part))
    return {step.argval for step in steps if step.opname == operation}


def _attributes(module: object, prefix: str, names: Iterable[str]) -> Named:
    return ((f"{prefix}:{name}", _attribute(module, name)) for name in names)


def _attribute(owner: Any, name: str) -> Variable:
    return Variable(lambda: vars(owner)[name], functools.partial(setattr, owner, name))
