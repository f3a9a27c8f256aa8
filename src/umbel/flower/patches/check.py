"""Checks that an untested version of Flower still has all that Umbel patches or calls.

A patch to a name that has gone would do nothing, and the run would go on without its screening or
its checkpoints. This file imports nothing from Flower by name, so that it loads whatever is gone.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from umbel.errors import InputError
from umbel.flower.patches import needs
from umbel.flower.patches.versions import (
    NEWEST_TESTED,
    OLDEST,
    find,
    format_minor,
    installed,
    version_on_disk,
)


class Mismatch(NamedTuple):
    """One way in which Flower is not what Umbel was written for."""

    text: str
    is_fatal: bool = True
    """False for something optional that Flower has added, which an app can do without."""


def check_flower(*, runs_script: bool = False) -> None:
    """Check an untested Flower before anything patches it, and warn of what it has added.

    Raises:
        InputError: It is too old, or lacks something that Umbel needs.
    """
    if OLDEST <= installed() <= NEWEST_TESTED:
        return
    flower = f"Flower {version_on_disk()}"
    oldest, newest = format_minor(OLDEST), format_minor(NEWEST_TESTED)
    if installed() < OLDEST:
        raise InputError(f'{flower} is too old for Umbel; run: pip install "flwr>={oldest}"')
    mismatches = find_mismatches(runs_script=runs_script)
    untested = f"{flower} is newer than those that Umbel is tested with ({oldest} to {newest})"
    if fatal := [mismatch.text for mismatch in mismatches if mismatch.is_fatal]:
        listed = "".join(f"\n  {text}" for text in fatal)
        raise InputError(
            f"{untested}, and has changed what Umbel relies on:{listed}\n"
            f'Upgrade Umbel, or run: pip install "flwr=={newest}.*"'
        )
    for mismatch in mismatches:
        print(f"warning: {untested}, and {mismatch.text}", file=sys.stderr)


def find_mismatches(*, runs_script: bool = False) -> list[Mismatch]:
    """Compare the installed Flower with `needs.py`. Flower must not have been patched yet."""
    names = [f"{module}:{name}" for module, all_ in needs.NAMES.items() for name in all_.split()]
    functions = {
        f"{module}:{name}": parameters
        for table in (needs.PARAMETERS, needs.SCRIPT_PARAMETERS if runs_script else {})
        for module, by_name in table.items()
        for name, parameters in by_name.items()
    }
    wanted = [*names, *functions, *needs.ATTRIBUTES]
    missing = {name: text for name in wanted if (text := _why_missing(name))}
    mismatches = [Mismatch(text) for text in missing.values()]
    for name, parameters in functions.items():
        if name not in missing:
            mismatches += _compare_parameters(_dotted(name), find(name), parameters)
    for subject, probe in _PROBES.items():
        try:
            mismatches += probe()
        except Exception as error:
            if not missing:  # which would be the cause
                mismatches.append(Mismatch(f"{subject} cannot be used as before: {error!r}"))
    return list(dict.fromkeys(mismatches))


def _dotted(name: str) -> str:
    return name.replace(":", ".")


def _why_missing(name: str) -> str | None:
    try:
        find(name)
    except AttributeError:
        module, _, path = name.partition(":")
        owner = f"{module}:{path.rpartition('.')[0]}"
        return ("." in path and _why_missing(owner)) or f"{_dotted(name)} is missing"
    except Exception as error:
        module = name.partition(":")[0]
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return f"the module {error.name} is missing"
        return f"Flower cannot be imported in full: {error!r}"
    return None


def _compare_parameters(name: str, function: Any, expected: str) -> Iterator[Mismatch]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        yield Mismatch(f"{name} is no longer a function")
        return
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    count = len(expected.split(", "))
    known, added = bare[:count], bare[count:]
    if str(inspect.Signature(known)) != f"({expected})" or any(map(_is_required, added)):
        yield Mismatch(f"{name} takes {inspect.Signature(bare)}, where Umbel expects ({expected})")
    elif added:
        text = f"{name} has gained ({', '.join(map(str, added))}), which Umbel does not support yet"
        yield Mismatch(text, is_fatal=False)


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


def _probe_strategies() -> Iterator[Mismatch]:
    for package, methods in needs.AGGREGATION_METHODS.items():
        kinds = [kind for kind in vars(find(package)).values() if isinstance(kind, type)]
        for method, parameters in methods.items():
            owners = [kind for kind in kinds if method in vars(kind)]
            if not owners:
                yield Mismatch(f"{package}.Strategy.{method} is missing")
            for kind in owners:
                name = f"{package}.{kind.__name__}.{method}"
                yield from _compare_parameters(name, vars(kind)[method], parameters)
    for name, module in vars(find("flwr.serverapp.strategy")).items():
        if hasattr(module, "sample_nodes") and name not in needs.SAMPLING_MODULES:
            text = f"the strategies in {module.__name__} sample nodes without Umbel's selection"
            yield Mismatch(text, is_fatal=False)


def _probe_attributes() -> Iterator[Mismatch]:
    for name, attributes in needs.ATTRIBUTES.items():
        instance = find(name)()
        for attribute in attributes.split():
            if not hasattr(instance, attribute):
                yield Mismatch(f"objects of {_dotted(name)} have no attribute {attribute}")


def _probe_grid() -> Iterator[Mismatch]:
    for method in sorted(find("flwr.serverapp:Grid").__abstractmethods__ - needs.GRID_METHODS):
        yield Mismatch(f"flwr.serverapp.Grid requires a method {method}, which Umbel's lacks")


def _compare_fields(name: str, instance: object, expected: set[str]) -> Iterator[Mismatch]:
    for field in sorted(expected - vars(instance).keys()):
        yield Mismatch(f"objects of {name} have no attribute {field}")
    for field in sorted(vars(instance).keys() - expected):
        yield Mismatch(f"objects of {name} have an attribute {field} that Umbel cannot set")


def _probe_records() -> Iterator[Mismatch]:
    for kind in ("ArrayRecord", "ConfigRecord", "MetricRecord", "RecordDict"):
        record = find(f"flwr.app:{kind}")()
        yield from _compare_fields(f"flwr.app.{kind}", record, needs.RECORD_FIELDS)
    view = find("flwr.app:RecordDict")().array_records
    yield from _compare_fields("flwr.app.RecordDict.array_records", view, needs.VIEW_FIELDS)


def _probe_array() -> Iterator[Mismatch]:
    import numpy as np

    kind = find("flwr.app:Array")
    yield from _compare_fields("flwr.app.Array", kind(np.zeros(1)), needs.ARRAY_FIELDS)
    for hook in sorted({"__getattr__", "__getstate__"} & vars(kind).keys()):
        yield Mismatch(f"flwr.app.Array has a {hook}, which Umbel's would replace")


def _probe_message() -> Iterator[Mismatch]:
    """Build a message as Umbel's Grid does. The engine sets its own identity later."""
    from umbel.flower.patches import internals

    internals.set_task_identity(1, internals.SUPERLINK_NODE_ID)
    records, kind = find("flwr.app:RecordDict")(), find("flwr.app:Message")
    stock = kind(records, 2, "train")
    yield from _compare_fields("flwr.app.Message", stock, needs.MESSAGE_FIELDS)
    internals.set_message_id(message := internals.new_message(stock.metadata, records), "first")
    if message.metadata.message_id != "first":
        yield Mismatch("objects of flwr.app.Metadata no longer keep their id in _message_id")


_PROBES: dict[str, Callable[[], Iterator[Mismatch]]] = {
    "a strategy": _probe_strategies,
    "a strategy or a workflow": _probe_attributes,
    "a record": _probe_records,
    "flwr.serverapp.Grid": _probe_grid,
    "flwr.app.Array": _probe_array,
    "flwr.app.Message": _probe_message,
}
