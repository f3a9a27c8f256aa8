"""Generates the C files that differ from plan to plan.

Only numbers are written into them, so a name in a user's file can never become code.
"""

import textwrap
from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import Any

import numpy as np

from umbel.errors import InputError
from umbel.splitting.firmware.quantisation import IntegerNetwork
from umbel.splitting.firmware.tables import FirmwareRoute, banks, roles, routes, weight_stream
from umbel.splitting.models.activations import ACTIVATIONS
from umbel.splitting.packets import network_tag
from umbel.splitting.plan.footprint import sum_bytes
from umbel.splitting.plan.placement import NO_NODE
from umbel.splitting.plan.plan import NetworkPlan

_BANK_BYTES = 32_000  # avr-gcc allows only arrays of less than 32 KiB
_MAX_ROUTES = 65_535
_MAX_AVR_ROUTES, _MAX_AVR_SLOTS = 4095, 8190  # what such an array holds, at 8 and 4 bytes each
_HEADS = {None: 0, "softmax": 1, "log_softmax": 2}


def generate_files(
    plan: NetworkPlan, integers: IntegerNetwork | None
) -> tuple[dict[str, str], list[str]]:
    """Return the text of each file by name, and a warning for each node too large for an AVR."""
    avr_warnings = []
    texts = {
        file.name: file.read_text(encoding="utf-8")
        for file in sorted((files(__package__) / "c").iterdir(), key=lambda file: file.name)
    }
    texts["umbel_model.h"] = _model_header(plan, integers)
    levels = plan.placement.levels
    flags = [roles(level) for level in levels]
    slots = [level.touches for level in levels]
    for node, own_routes in enumerate(routes(plan)):
        name = "sink.c" if node == len(plan.nodes) else f"node_{node}.c"
        if len(own_routes) > _MAX_ROUTES:
            raise InputError(
                f"{name} would receive {len(own_routes):,} runs of values, and the most is "
                f"{_MAX_ROUTES:,}; raise --packet-size, or use --protocol owner"
            )
        kept = [np.flatnonzero(each[node]) for each in slots]
        own_roles = np.concatenate([f[node, k] for f, k in zip(flags, kept, strict=True)])
        texts[name] = "\n".join(_node_source(plan, integers, node, kept, own_roles, own_routes))
        if warning := _avr_warning(len(own_routes), len(own_roles)):
            avr_warnings.append(f"{name} {warning}")
            texts[name] = f'#ifdef __AVR__\n#error "{avr_warnings[-1]}"\n#endif\n{texts[name]}'
    texts["umbel_plan.h"] = _plan_header(plan, list(texts.values()))
    return texts, avr_warnings


def _avr_warning(route_count: int, slot_count: int) -> str | None:
    if route_count > _MAX_AVR_ROUTES:
        return (
            f"receives {route_count:,} runs of values, and an AVR can take {_MAX_AVR_ROUTES:,}; "
            "plan it with a larger --packet-size, or with --protocol owner"
        )
    if slot_count > _MAX_AVR_SLOTS:
        return (
            f"touches {slot_count:,} neurons, and an AVR can hold {_MAX_AVR_SLOTS:,}; "
            "plan it on more nodes"
        )
    return None


def _plan_header(plan: NetworkPlan, other_files: list[str]) -> str:
    """Return umbel_plan.h.

    The tag is a checksum of the text of all other files. Any edit to c/, even of a comment, thus
    gives nodes that ignore the packets of nodes that were exported before the edit.
    """
    placement, sizes = plan.placement, plan.network.sizes
    tag = network_tag(bytes([plan.packet_bytes]), *(text.encode() for text in other_files))
    every_node = " ".join(f"X({node})" for node in range(placement.nodes))
    return "/* What all the nodes of this plan share. */\n" + _defines(
        UMBEL_INT8=int(plan.precision == "int8"),
        UMBEL_TAG=f"0x{tag:04x}u",
        UMBEL_PACKET_BYTES=plan.packet_bytes,
        UMBEL_INPUTS=sizes[0],
        UMBEL_OUTPUTS=sizes[-1],
        UMBEL_LEVELS=len(sizes),
        UMBEL_NODES=placement.nodes,
        **{"UMBEL_EACH_NODE(X)": every_node},
    )


def _model_header(plan: NetworkPlan, integers: IntegerNetwork | None) -> str:
    sensors = np.where(plan.placement.sensors == NO_NODE, len(plan.nodes), plan.placement.sensors)
    lists = {"UMBEL_SENSOR_OF_INPUT": _braces(sensors)}
    if integers:
        lists["UMBEL_INPUT_OFFSETS"] = _braces(integers.inputs.offset)
        lists["UMBEL_INPUT_SCALES"] = _braces(integers.inputs.scale)
        lists["UMBEL_OUTPUT_OFFSET"] = _literal(integers.outputs.offset[0])
        lists["UMBEL_OUTPUT_SCALE"] = _literal(integers.outputs.scale[0])
    return "/* What the inputs and the outputs stand for. umbel_convert.h uses it. */\n" + _defines(
        UMBEL_HEAD=_HEADS[plan.network.head],
        **{name: text.replace("\n", " \\\n") for name, text in lists.items()},
    )


def _node_source(
    plan: NetworkPlan,
    integers: IntegerNetwork | None,
    node: int,
    kept: list[Any],
    own_roles: Any,
    own_routes: list[FirmwareRoute],
) -> Iterator[str]:
    """Yield the pieces of one node's C file. `kept` has the neurons that it touches, by level."""
    layers = integers.layers if integers else plan.network.layers
    streams, masked = zip(*_streams(plan, integers, node), strict=True)
    firsts, starts = np.cumsum([0, *map(len, kept)]), np.cumsum([0, *map(len, streams)])

    def by_slot(field: str) -> Any:
        parts = zip(layers, kept[1:], strict=True)
        return np.concatenate([getattr(layer, field)[neurons] for layer, neurons in parts])

    yield "/* Written by umbel split export. */"
    yield '#include "umbel_tables.h"\n'
    yield _defines(
        NODE=node,
        SLOTS=firsts[-1],
        INPUT_SLOTS=firsts[1],
        ROUTES=len(own_routes),
        BANK_BYTES=_BANK_BYTES,
    )
    levels = [(0, firsts[1], 0, 0, 0, 0)] + [
        (
            firsts[d + 1],
            firsts[d + 2],
            *divmod(starts[d], _BANK_BYTES),
            masked[d],
            sum_bytes(plan.precision, size),
        )
        for d, size in enumerate(plan.network.sizes[:-1])
    ]
    yield _table("struct level", "levels", map(_row, levels))
    yield _table("uint8_t", "roles", own_roles)
    yield _table("struct route", "routes", map(_row, own_routes), filler=_row([0] * 6))
    yield _table("umbel_sum", "biases", by_slot("bias"))
    if integers:
        yield _table("uint16_t", "multipliers", by_slot("multiplier"))
        yield _table("uint8_t", "shifts", by_slot("shift"))
    yield from _weights(streams)
    yield from _activations(plan, integers)
    yield '#include "umbel_core.h"\n'


def _streams(
    plan: NetworkPlan, integers: IntegerNetwork | None, node: int
) -> Iterator[tuple[bytes, bool]]:
    layers, levels = integers.layers if integers else plan.network.layers, plan.placement.levels
    for depth, holders in enumerate(plan.placement.assignment):
        cells = np.ix_(levels[depth + 1].makes[node], levels[depth].reads[node])
        block = layers[depth].weights[cells].astype("i1" if integers else "<f4")
        yield weight_stream(block, holders[cells] == node)


def _weights(streams: Iterable[bytes]) -> Iterator[str]:
    arrays = banks(list(streams), _BANK_BYTES)
    last = len(arrays) - 1
    for number, bank in enumerate(arrays):
        yield _table("uint8_t", f"weights_{number}", bank)
    cases = [f"if (bank == {n}) return FLASH_BYTE(weights_{n}, offset);" for n in range(last)]
    ending = f"return FLASH_BYTE(weights_{last}, offset);"
    yield _function(
        "uint8_t weight_byte(uint16_t bank, uint16_t offset)", [*(cases or ["(void)bank;"]), ending]
    )


def _activations(plan: NetworkPlan, integers: IntegerNetwork | None) -> Iterator[str]:
    cases = []
    for level, layer in enumerate(plan.network.layers, start=1):
        if not integers:
            form = ACTIVATIONS[layer.activation.name].c.format(
                alpha=_literal(layer.activation.alpha)
            )
            cases.append(f"if (level == {level}) return {form};")
        elif (table := integers.layers[level - 1].table) is not None:
            yield _table("uint8_t", f"curve_{level}", table + 128)
            cases.append(
                f"if (level == {level}) return (int8_t)(FLASH_BYTE(curve_{level}, x + 128) - 128);"
            )
    head = "umbel_value activate(uint8_t level, umbel_value x)"
    yield _function(head, [*(cases or ["(void)level;"]), "return x;"])


def _function(head: str, lines: Iterable[str]) -> str:
    return f"static {head} {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def _table(kind: str, name: str, items: Iterable[Any], filler: object = 0) -> str:
    """Define an array in flash. An empty one gets the `filler`, since C has no empty arrays."""
    return f"static const {kind} {name}[] IN_FLASH = {_braces(list(items) or [filler])};\n"


def _row(numbers: Iterable[Any]) -> str:
    return "{" + ",".join(str(int(number)) for number in numbers) + "}"


def _braces(items: Iterable[Any]) -> str:
    words = [f"{_literal(item)}," for item in items]
    count = max(1, 96 // (max(map(len, words)) + 1))
    lines = (" ".join(words[start : start + count]) for start in range(0, len(words), count))
    return "{\n" + textwrap.indent("\n".join(lines), "    ") + "\n}"


def _literal(item: Any) -> str:
    return f"{float(np.float32(item)):.8e}f" if isinstance(item, float | np.floating) else str(item)


def _defines(**values: object) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in values.items())
