"""Builds a `Fleet` from a fleet file, a bare latency matrix or a preset.

docs/fleet.md describes the format. `schema.py` checks each section by itself, and this module
checks that the sections fit together.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from umbel.arrays import Floats
from umbel.errors import InputError
from umbel.files import FLEET, File, user_path
from umbel.fleet.availability import AvailabilitySection, read_schedules
from umbel.fleet.devices import DeviceKind
from umbel.fleet.fleet import Fleet
from umbel.fleet.links import MAX_TABLE_NODES, LinkChange, TableChange
from umbel.fleet.matrix import LatencyMatrix, read_matrix
from umbel.fleet.matrix_cells import UNITS
from umbel.fleet.schema import MAX_NODES, DeviceSection, FleetDocument, LatencySection, LinkSection
from umbel.formats import check_format, read_toml
from umbel.memory import check_memory, refusing_memory_errors
from umbel.spelling import suggest
from umbel.units import format_count, parse_choice
from umbel.validation import validate

FORMAT_VERSION = 1
PRESETS = Path(__file__).with_name("presets")

_Section = dict[str, Any]


def preset_names() -> list[str]:
    """The names of the fleets that come with Umbel."""
    return sorted(file.stem for file in PRESETS.glob("*.toml"))


def read_fleet(given: File, unit: str | None = None) -> Fleet:
    """Read a fleet file, a bare latency matrix or a preset.

    `unit` is the unit of the bare numbers in a matrix. Without it, the unit is inferred.
    """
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
                return _from_toml(read_toml(file, FLEET), file, str(source), unit).checked()
            no_devices = Fleet(source=str(source), kinds=(), size=0)
            return _with_tables(no_devices, {0: read_matrix(file, unit)})
    except InputError as error:
        names_the_file = str(file) in str(error)
        raise InputError(str(error) if names_the_file else f"{source}: {error}") from None


def _from_toml(toml: dict[str, Any], file: Path, source: str, unit: str | None) -> Fleet:
    check_format(toml.get("format", 1), FORMAT_VERSION, "it")
    document = validate(FleetDocument, toml, "the fleet")
    kinds, remarks = _read_devices(document, file.parent)
    tables = _read_tables(document.latency, file.parent, unit)
    if not kinds and not tables:
        raise InputError("it has no [[device]] and no [[latency]]; describe at least one device")
    size = sum(kind.count for kind in kinds)
    fleet = Fleet(source=source, kinds=kinds, size=size, remarks=remarks, **document.fleet_fields())
    has_pairwise_latencies = bool(tables or document.link)
    if size > (MAX_TABLE_NODES if has_pairwise_latencies else MAX_NODES):
        raise InputError(
            f"it has {size:,} devices; the most is {MAX_NODES:,}, "
            f"or {MAX_TABLE_NODES:,} with [[latency]] or [[link]]"
        )
    if not has_pairwise_latencies:
        if document.aggregator is not None:
            raise InputError("it names an aggregator, but has no [[latency]] or [[link]] to it")
        return fleet
    if given := sorted({"server_uplink", "server_downlink"} & set(toml)):
        raise InputError(
            f"it gives {given[0]}, but with [[latency]] or [[link]] one of the nodes aggregates; "
            "give that device an uplink and a downlink instead"
        )
    return _with_links(_with_tables(fleet, tables), document.link, document.aggregator)


def _read_devices(
    document: FleetDocument, folder: Path
) -> tuple[tuple[DeviceKind, ...], tuple[str, ...]]:
    """The kinds of device, and remarks on their traces."""
    kinds, tables = [], {}
    for number, section in enumerate(document.device, start=1):
        where = f'device "{section["name"]}"' if "name" in section else f"device {number}"
        kinds.append(validate(DeviceSection, section, where).to_kind())
        if isinstance(table := section.get("availability"), dict):
            owner = f"the availability of {where}"
            tables[kinds[-1].name] = validate(AvailabilitySection, table, owner)
    _check_distinct_names(kinds)
    schedules, remarks = read_schedules(tables, folder, document.start)
    for index, kind in enumerate(kinds):
        if schedule := schedules.get(kind.name):
            share = schedule.intervals.online_share
            kinds[index] = replace(kind, schedule=schedule, availability=share)
    return tuple(kinds), remarks


def _check_distinct_names(kinds: Sequence[DeviceKind]) -> None:
    """The nodes of a counted kind "pi" are named "pi-0", "pi-1" and so on."""
    for name, count in Counter(kind.name for kind in kinds).items():
        if count > 1:
            raise InputError(f'{count} devices are named "{name}"; rename them, or use count')
    counted = {kind.name for kind in kinds if kind.is_counted}
    for kind in kinds:
        stem, _, suffix = kind.name.rpartition("-")
        if not kind.is_counted and stem in counted and suffix.isdigit():
            raise InputError(f'"{kind.name}" is also the name of one of the "{stem}"; rename it')


def _read_tables(
    sections: Sequence[_Section], folder: Path, unit: str | None
) -> dict[float, LatencyMatrix]:
    """The matrix of each `[[latency]]`, by the simulated time at which it takes effect."""
    tables: dict[float, LatencyMatrix] = {}
    read_once = cache(read_matrix)  # a daily cycle names the same files again and again
    for number, section in enumerate(sections, start=1):
        where = f"[[latency]] {number}"
        table = validate(LatencySection, section, where)
        if table.at in tables:
            raise InputError(f'{where} begins when an earlier one does; give it a later "at"')
        if table.matrix is not None:
            tables[table.at] = table.matrix
        elif table.file is not None:
            path = folder / user_path(table.file.replace("\\", "/"), f"file of {where}")
            tables[table.at] = read_once(path, table.unit or unit)
    return tables


def _with_tables(fleet: Fleet, tables: dict[float, LatencyMatrix]) -> Fleet:
    """Add the latency tables to a fleet, with their rows and columns in the order of its nodes.

    If the first table names all of the devices, they are matched by name. If it has other names
    and all kinds are counted, the nodes take its names. Otherwise, they are matched by position.
    """
    if not tables:
        return replace(fleet, table_size=fleet.size)
    first = tables[min(tables)]
    size = len(first.rtt_seconds)
    if not fleet.kinds:
        nodes = DeviceKind(name="node", count=size, is_counted=True)
        fleet = replace(fleet, kinds=(nodes,), size=size)
    if size < fleet.size:
        raise InputError(
            f"it has {fleet.size:,} devices, but its latency table has only "
            f"{format_count(size, 'node')}; give the table a row and a column for each device"
        )
    names = [*fleet.names, *(f"node-{number}" for number in range(fleet.size, size))]
    is_matched_by_name = bool(first.names) and set(fleet.names) <= set(first.names or ())
    are_all_counted = all(kind.is_counted for kind in fleet.kinds)
    if first.names and is_matched_by_name:
        names = list(dict.fromkeys([*fleet.names, *first.names]))
    elif first.names and are_all_counted:
        names = list(first.names)
    return replace(
        fleet,
        table_size=size,
        table_names=tuple(names) if first.names else (),
        has_fixed_nodes=is_matched_by_name or not are_all_counted,
        changes=tuple(TableChange(at, _reorder(tables[at], names)) for at in sorted(tables)),
        first_aggregator=0,
        remarks=(*fleet.remarks, *first.remarks),
    )


def _reorder(matrix: LatencyMatrix, names: list[str]) -> Floats:
    """The matrix's round trips, with rows and columns in the order of `names`."""
    if len(matrix.rtt_seconds) != len(names):
        raise InputError(
            f"its latency tables have {len(names):,} and {len(matrix.rtt_seconds):,} nodes; "
            "give them all the same nodes"
        )
    if matrix.names is None:
        return matrix.rtt_seconds
    indices = _indices_of(matrix.names)
    order = [_find_node(name, indices, "a latency table") for name in names]
    check_memory(matrix.rtt_seconds.nbytes, "it")
    return matrix.rtt_seconds[np.ix_(order, order)]


def _with_links(fleet: Fleet, sections: Sequence[_Section], aggregator: str | None) -> Fleet:
    """Add each `[[link]]` and the first aggregator to a fleet whose nodes have their names."""
    links: dict[tuple[float, int, int], LinkChange] = {}
    indices = _indices_of(fleet.names)
    for number, section in enumerate(sections, start=1):
        where = f"[[link]] {number}"
        link = validate(LinkSection, section, where)
        key = link.at, _find_node(link.source, indices), _find_node(link.target, indices)
        if key in links:
            raise InputError(
                f'{where} repeats an earlier one; leave it out, or give it a later "at"'
            )
        links[key] = LinkChange(*key, link.rtt_seconds, link.jitter_seconds, link.loss)
    changes = sorted([*fleet.changes, *links.values()], key=lambda change: change.at)
    if changes[0].at > 0:
        raise InputError('all its latencies begin later; leave out "at" for those at the start')
    first = 0 if aggregator is None else _find_node(aggregator, indices)
    is_fixed = fleet.has_fixed_nodes or bool(links) or aggregator is not None
    return replace(fleet, changes=tuple(changes), first_aggregator=first, has_fixed_nodes=is_fixed)


def _indices_of(names: Sequence[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def _find_node(name: str, indices: Mapping[str, int], owner: str = "it") -> int:
    if name not in indices:
        hint = suggest(name, list(indices), "there are")
        raise InputError(f'{owner} has no node "{name}"; {hint}')
    return indices[name]
