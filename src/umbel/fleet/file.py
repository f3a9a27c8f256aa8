"""Reads a fleet file. docs/fleet.md describes the format."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from umbel.arrays import Floats
from umbel.errors import InputError
from umbel.files import FLEET, File, check_format, read_toml, suggest, user_path
from umbel.fleet.devices import Kind
from umbel.fleet.fleet import Fleet
from umbel.fleet.links import MAX_TABLE_NODES, Link, Table
from umbel.fleet.matrix import UNITS, Matrix, read_matrix
from umbel.fleet.values import Key, amount, read_keys, sections, snr_both_ways, text
from umbel.memory import check_memory, refusing_memory_errors
from umbel.units import (
    format_count,
    parse_bytes,
    parse_choice,
    parse_decibels,
    parse_rate,
    parse_seconds,
    parse_share,
    whole_number,
)

FORMAT_VERSION = 1
PRESETS = Path(__file__).with_name("presets")
MAX_NODES = 10_000_000

_moment = partial(parse_seconds, allow_zero=True)
_spread = partial(amount, most=5)


def _latency_steps(value: object, name: str) -> tuple[tuple[float, float], ...]:
    steps = value if isinstance(value, dict) else {"0": value}
    parsed = {_moment(at, f"a time in {name}"): _moment(rtt, name) for at, rtt in steps.items()}
    if 0 not in parsed:
        raise InputError(f'{name} does not begin at "0s"; say what it is from the start')
    return tuple(sorted(parsed.items()))


def _traits(value: object, name: str) -> dict[str, object]:
    if isinstance(value, dict) and all(isinstance(v, int | float | str) for v in value.values()):
        return value
    raise InputError(f"{name} must be a table of numbers and texts, such as {{ battery = 0.8 }}")


def _as_it_is(value: object, _name: str) -> object:
    return value


_FLEET_KEYS = {
    "format": Key("format", whole_number),
    "seed": Key("seed", partial(whole_number, least=0)),
    "aggregator": Key("aggregator", text),
    "availability_period": Key("availability_seconds", parse_seconds),
    "server_uplink": Key("server_uplink_bps", parse_rate),
    "server_downlink": Key("server_downlink_bps", parse_rate),
    "server_time": Key("server_seconds", _moment),
    "commit_time": Key("commit_seconds", _moment),
    "device": Key("device", sections),
    "latency": Key("latency", sections),
    "link": Key("link", sections),
}
_DEVICE_KEYS = {
    "name": Key("name", text, required=True),
    "count": Key("count", partial(whole_number, most=MAX_NODES)),
    "compute": Key("example_seconds", _moment),
    "evaluate": Key("evaluation_seconds", _moment),
    "overhead": Key("overhead_seconds", _moment),
    "warmup": Key("warmup_seconds", _moment),
    "speed": Key("speed", partial(amount, least=1e-9)),
    "compute_spread": Key("compute_spread", _spread),
    "ram": Key("ram_bytes", parse_bytes),
    "flash": Key("flash_bytes", parse_bytes),
    "uplink": Key("uplink_bps", parse_rate),
    "downlink": Key("downlink_bps", parse_rate),
    "link_spread": Key("link_spread", _spread),
    "snr": Key("snr", parse_decibels),
    "snr_up": Key("snr_up_db", parse_decibels),
    "snr_down": Key("snr_down_db", parse_decibels),
    "latency": Key("latency_steps", _latency_steps),
    "latency_spread": Key("latency_spread", _spread),
    "jitter": Key("jitter_seconds", _moment),
    "loss": Key("loss", parse_share),
    "availability": Key("availability", parse_share),
    "dropout": Key("dropout", parse_share),
    "traits": Key("traits", _traits),
}
_TABLE_KEYS = {
    "at": Key("at", _moment),
    "file": Key("file", text),
    "unit": Key("unit", partial(parse_choice, choices=list(UNITS))),
    "ms": Key("ms", _as_it_is),
}
_LINK_KEYS = {
    "at": Key("at", _moment),
    "from": Key("from", text, required=True),
    "to": Key("to", text, required=True),
    "latency": Key("latency", parse_seconds),
    "jitter": Key("jitter", _moment),
    "loss": Key("loss", parse_share),
}


def preset_names() -> list[str]:
    """The fleets that come with Umbel."""
    return sorted(file.stem for file in PRESETS.glob("*.toml"))


def read_fleet(given: File, unit: str | None = None) -> Fleet:
    """Read a fleet file, a bare latency matrix or a preset. `unit` is that of a matrix."""
    unit = None if unit is None else parse_choice(unit, "--unit", list(UNITS))
    file, source = user_path(given, "the fleet"), Path(given)
    if not file.is_file() and str(source) in preset_names():
        file = PRESETS / f"{source}.toml"
    if not file.exists():
        hint = suggest(str(source), preset_names(), "the presets are")
        raise InputError(f"there is no fleet file or preset {source}; {hint}")
    try:
        with refusing_memory_errors(file):
            if file.suffix.lower() == ".toml":
                return _from_toml(read_toml(file, FLEET), file, str(source), unit)
            bare = Fleet(source=str(source), kinds=(), size=0)
            return _with_tables(bare, {0: read_matrix(file, unit)})
    except InputError as error:
        named = str(file) in str(error)
        raise InputError(str(error) if named else f"{source}: {error}") from None


def _from_toml(document: dict[str, Any], file: Path, source: str, unit: str | None) -> Fleet:
    check_format(document.get("format", 1), FORMAT_VERSION, "it")
    fields = read_keys(document, _FLEET_KEYS, "the fleet")
    fields.pop("format", None)
    kinds = _kinds(fields.pop("device", []))
    tables = _tables(fields.pop("latency", []), file.parent, unit)
    links, aggregator = fields.pop("link", []), fields.pop("aggregator", None)
    if not kinds and not tables:
        raise InputError("it has no [[device]] and no [[latency]]; describe at least one device")
    fleet = Fleet(source=source, kinds=kinds, size=sum(kind.count for kind in kinds), **fields)
    if fleet.size > (MAX_TABLE_NODES if tables or links else MAX_NODES):
        raise InputError(
            f"it has {fleet.size:,} devices; the most is {MAX_NODES:,}, "
            f"or {MAX_TABLE_NODES:,} with [[latency]] or [[link]]"
        )
    if not tables and not links:
        if aggregator is not None:
            raise InputError("it names an aggregator, but has no [[latency]] or [[link]] to it")
        return fleet
    if given := sorted({"server_uplink", "server_downlink"} & set(document)):
        raise InputError(
            f"it gives {given[0]}, but with [[latency]] or [[link]] one of the nodes aggregates; "
            "give that device an uplink and a downlink instead"
        )
    return _with_links(_with_tables(fleet, tables), links, aggregator)


def _kinds(devices: Sequence[dict[str, Any]]) -> tuple[Kind, ...]:
    kinds = []
    for number, device in enumerate(devices, start=1):
        where = f'device "{device["name"]}"' if "name" in device else f"device {number}"
        if {"compute", "speed"} <= set(device):
            raise InputError(f"{where} has both compute and speed; leave out one of them")
        fields = snr_both_ways(read_keys(device, _DEVICE_KEYS, where))
        if ("snr_up_db" in fields) != ("snr_down_db" in fields):
            raise InputError(f"{where} has an SNR one way only; give snr, or snr_up and snr_down")
        kinds.append(Kind(is_counted="count" in device, **fields))
    for name, count in Counter(kind.name for kind in kinds).items():
        if count > 1:
            raise InputError(f'{count} devices are named "{name}"; rename them, or use count')
    counted = {kind.name for kind in kinds if kind.is_counted}
    for kind in kinds:
        stem, _, number_in_name = kind.name.rpartition("-")
        if not kind.is_counted and stem in counted and number_in_name.isdigit():
            raise InputError(f'"{kind.name}" is also the name of one of the "{stem}"; rename it')
    return tuple(kinds)


def _tables(entries: list[dict[str, Any]], folder: Path, unit: str | None) -> dict[float, Matrix]:
    tables: dict[float, Matrix] = {}
    read_once = cache(read_matrix)  # a daily cycle names the same files again and again
    for number, entry in enumerate(entries, start=1):
        where = f"[[latency]] {number}"
        fields = read_keys(entry, _TABLE_KEYS, where)
        if ("file" in fields) == ("ms" in fields) or {"ms", "unit"} <= set(fields):
            raise InputError(f"{where} needs either a file, with its unit, or rows of ms")
        if (at := fields.get("at", 0.0)) in tables:
            raise InputError(f'{where} begins when an earlier one does; give it a later "at"')
        if "ms" in fields:
            tables[at] = _inline_matrix(fields["ms"], f"ms of {where}")
        else:
            path = folder / user_path(fields["file"].replace("\\", "/"), f"file of {where}")
            tables[at] = read_once(path, fields.get("unit", unit))
    return tables


def _inline_matrix(rows: object, name: str) -> Matrix:
    if not isinstance(rows, list) or len(rows) < 2:
        raise InputError(f"{name} must have a row for each node, as in [[0, 40], [45, 0]]")
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, list) or len(row) != len(rows):
            raise InputError(f"row {number} of {name} must have {len(rows)} values, one a node")
    # TOML has no null, so a gap is 0, nan or "-".
    cell: Callable[[Any], float] = partial(amount, name=f"a value in {name}")
    ms = np.array([[0 if v in ("-", "") or v != v else cell(v) for v in row] for row in rows])
    if not ms[~np.eye(len(ms), dtype=bool)].any():
        raise InputError(f"{name} has no measurement between two nodes")
    return Matrix(None, np.where(ms == 0, np.nan, ms / 1000))


def _with_tables(fleet: Fleet, tables: dict[float, Matrix]) -> Fleet:
    """Name the nodes, and put each table in their order."""
    if not tables:
        return replace(fleet, table_size=fleet.size)
    first = tables[min(tables)]
    size = len(first.rtt_seconds)
    if not fleet.kinds:
        fleet = replace(fleet, kinds=(Kind(name="node", count=size, is_counted=True),), size=size)
    if size < fleet.size:
        raise InputError(
            f"it has {fleet.size:,} devices, but its latency table has only "
            f"{format_count(size, 'node')}; give the table a row and a column for each device"
        )
    names = [*fleet.names, *(f"node-{number}" for number in range(fleet.size, size))]
    is_matched = bool(first.names) and set(fleet.names) <= set(first.names or ())
    is_counted = all(kind.is_counted for kind in fleet.kinds)
    if first.names and is_matched:
        names = list(dict.fromkeys([*fleet.names, *first.names]))
    elif first.names and is_counted:
        names = list(first.names)
    return replace(
        fleet,
        table_size=size,
        table_names=tuple(names) if first.names else (),
        has_fixed_nodes=is_matched or not is_counted,
        changes=tuple(Table(at, _in_order(tables[at], names)) for at in sorted(tables)),
        first_aggregator=0,
        remarks=first.remarks,
    )


def _in_order(matrix: Matrix, names: list[str]) -> Floats:
    if len(matrix.rtt_seconds) != len(names):
        raise InputError(
            f"its latency tables have {len(names):,} and {len(matrix.rtt_seconds):,} nodes; "
            "give them all the same nodes"
        )
    if matrix.names is None:
        return matrix.rtt_seconds
    numbers = _numbered(matrix.names)
    order = [_node(name, numbers, "a latency table") for name in names]
    check_memory(matrix.rtt_seconds.nbytes, "it")
    return matrix.rtt_seconds[np.ix_(order, order)]


def _with_links(fleet: Fleet, entries: list[dict[str, Any]], aggregator: str | None) -> Fleet:
    links: dict[tuple[float, int, int], Link] = {}
    numbers = _numbered(fleet.names)
    for number, entry in enumerate(entries, start=1):
        where = f"[[link]] {number}"
        fields = read_keys(entry, _LINK_KEYS, where)
        source, target = (_node(fields[end], numbers, "it") for end in ("from", "to"))
        if source == target:
            raise InputError(f'{where} goes from "{fields["to"]}" to itself; name two nodes')
        if "latency" not in fields and fields.get("loss") != 1:
            raise InputError(f'{where} has no latency; give one, or loss = "100%" if it is down')
        figures = fields.get("latency", math.nan), fields.get("jitter", 0), fields.get("loss", 0)
        link = Link(fields.get("at", 0.0), source, target, *figures)
        if links.setdefault(link[:3], link) is not link:
            raise InputError(
                f'{where} repeats an earlier one; leave it out, or give it a later "at"'
            )
    changes = sorted([*fleet.changes, *links.values()], key=lambda change: change.at)
    if changes[0].at > 0:
        raise InputError('all its latencies begin later; leave out "at" for those at the start')
    first = 0 if aggregator is None else _node(aggregator, numbers, "it")
    is_fixed = fleet.has_fixed_nodes or bool(links) or aggregator is not None
    return replace(fleet, changes=tuple(changes), first_aggregator=first, has_fixed_nodes=is_fixed)


def _numbered(names: Sequence[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}


def _node(name: str, numbers: Mapping[str, int], owner: str) -> int:
    if name not in numbers:
        hint = suggest(name, list(numbers), "there are")
        raise InputError(f'{owner} has no node "{name}"; {hint}')
    return numbers[name]
