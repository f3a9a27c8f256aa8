"""Reads --sensors, which says which node senses which input."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from umbel.errors import InputError
from umbel.spelling import suggest
from umbel.splitting.arrays import Ints
from umbel.splitting.models.graph import Region
from umbel.splitting.models.graph_network import GraphNetwork
from umbel.splitting.options import Sensors
from umbel.splitting.packets import MAX_NODES
from umbel.splitting.plan.placement import NO_NODE
from umbel.units import format_some, whole_number

_RANGE = re.compile(r"([0-9]{1,9})(?: ?[-\N{EN DASH}] ?([0-9]{1,9}))?")
_PATCHES = re.compile(r"([1-9][0-9]{0,2})(?: ?[xX\N{MULTIPLICATION SIGN}] ?([1-9][0-9]{0,2}))?")


def sensor_of_each_input(sensors: Sensors | None, inputs: int, names: Sequence[str]) -> Ints:
    """Return the node that senses each input, or NO_NODE. `names` are the nodes' names."""
    if sensors is not None and not isinstance(sensors, Mapping):
        sensor_of = _divide_inputs(str(sensors).strip(), inputs)
        if sensor_of.max() >= len(names):
            raise InputError(
                f"--sensors {sensors} needs {sensor_of.max() + 1} nodes; raise --nodes"
            )
        return sensor_of
    sensor_of = np.full(inputs, NO_NODE, np.int16)
    for key, given in (sensors or {}).items():
        node = _node_number(key, names)
        for index in _input_numbers(given, inputs, f"an input of {names[node]}"):
            if sensor_of[index] not in (NO_NODE, node):
                raise InputError(
                    f"both {names[sensor_of[index]]} and {names[node]} sense input {index}; "
                    "give each input one sensor"
                )
            sensor_of[index] = node
    return sensor_of


def graph_sensors(sensors: Sensors | None, network: GraphNetwork, names: Sequence[str]) -> Ints:
    """Do as `sensor_of_each_input`, except that a count gives bands of an image or a sequence."""
    shape, count = network.input_shape, str(sensors).strip()
    if shape.rows == 1 or not re.fullmatch("[1-9][0-9]{0,2}", count):
        return sensor_of_each_input(sensors, shape.size, names)
    sensor_of = np.empty(shape.size, np.int16)
    sensor_of[network.input_order] = sensor_of_each_input(count, shape.rows, names)[:, None, None]
    return sensor_of


def sensed_regions(
    sensor_of: Ints, network: GraphNetwork, names: Sequence[str]
) -> dict[int, Region]:
    """Return the region of the input that each sensor, and the sink, supplies."""
    regions, cells = {}, np.where(sensor_of == NO_NODE, len(names), sensor_of)[network.input_order]
    for node in np.unique(cells).tolist():
        rows, _, channels = (each.tolist() for each in np.nonzero(cells == node))
        regions[node] = Region(min(rows), max(rows) + 1, min(channels), max(channels) + 1)
        if (cells[regions[node].slices] != node).any():
            shape = network.input_shape
            raise InputError(
                f"the inputs of {[*names, 'the sink'][node]} are not whole rows or whole channels "
                f"of the network's {shape.rows} rows, {shape.columns} columns and "
                f"{shape.channels} channels; change --sensors"
            )
    return regions


def standalone_sensors(sensors: Sensors, inputs: int) -> tuple[Ints, list[str]]:
    """Return each input's sensor, and the sensors' names, when there is no list of nodes.

    Every input must have a sensor, and every sensor an input.
    """
    max_sensors = MAX_NODES - 1
    if not isinstance(sensors, Mapping):
        sensor_of = _divide_inputs(str(sensors).strip(), inputs)
        count = whole_number(sensor_of.max() + 1, "the number of sensors", maximum=max_sensors)
        return sensor_of, [f"sensor-{number}" for number in range(count)]
    whole_number(len(sensors), "the number of sensors", maximum=max_sensors)
    names = [f"sensor-{key}" if str(key).isdecimal() else str(key) for key in sensors]
    sensor_of = sensor_of_each_input(dict(zip(names, sensors.values(), strict=True)), inputs, names)
    if missed := np.flatnonzero(sensor_of == NO_NODE).tolist():
        raise InputError(f"--sensors leaves out input {format_some(missed)}; give each a sensor")
    if len(np.unique(sensor_of)) < len(names):
        raise InputError("--sensors has a sensor with no input; leave it out")
    return sensor_of, names


def _divide_inputs(text: str, inputs: int) -> Ints:
    """Divide the inputs into equal runs for "4", or into patches of a square image for "2x2"."""
    if not (match := _PATCHES.fullmatch(text)):
        raise InputError(f'--sensors is "{text}"; give a count, patches such as 2x2, or NODE=0-15')
    if not match[2]:
        count = whole_number(int(match[1]), "--sensors", maximum=inputs)
        return (np.arange(inputs) * count // inputs).astype(np.int16)
    down, across, side = int(match[1]), int(match[2]), math.isqrt(inputs)
    if side * side != inputs or max(down, across) > side:
        raise InputError(
            f"--sensors is {text}, but {inputs:,} inputs are no square image with that many "
            "patches; list each sensor's inputs, as in 0=0-15"
        )
    row, column = np.divmod(np.arange(inputs), side)
    return np.asarray(row * down // side * across + column * across // side)


def _node_number(key: int | str, names: Sequence[str]) -> int:
    text = str(key).strip()
    if text in names:
        return names.index(text)
    if re.fullmatch("[0-9]{1,3}", text) and int(text) < len(names):
        return int(text)
    raise InputError(f'--sensors: there is no node "{key}"; {suggest(text, names, "there are")}')


def _input_numbers(given: str | Iterable[int], inputs: int, name: str) -> list[int]:
    if not isinstance(given, Iterable):
        given = [given]
    if not isinstance(given, str):
        return [whole_number(index, name, 0, inputs - 1) for index in given]
    numbers: list[int] = []
    for part in given.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f'{name} is "{part}"; list numbers and ranges, such as 0-3,8')
        last = whole_number(int(match[2] or match[1]), name, 0, inputs - 1)
        numbers += range(int(match[1]), last + 1)
    return numbers
