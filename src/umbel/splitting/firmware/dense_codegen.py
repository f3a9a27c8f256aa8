"""Generates each node's C file for a dense network. c/umbel_dense_tables.h explains the tables."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from umbel.errors import InputError
from umbel.splitting.firmware.c_text import defines, function, literal, row, table
from umbel.splitting.firmware.quantisation import IntegerNetwork
from umbel.splitting.firmware.tables import FirmwareRoute, banks, roles, routes, weight_stream
from umbel.splitting.models.activations import ACTIVATIONS
from umbel.splitting.plan.footprint import cortex_extra_bytes, sum_bytes
from umbel.splitting.plan.plan import NetworkPlan
from umbel.splitting.plan.results import NodeCost, SplitPlan

_BANK_BYTES = 32_000  # avr-gcc allows only arrays of less than 32 KiB
_MAX_ROUTES = 65_535
_MAX_AVR_ROUTES, _MAX_AVR_SLOTS = 4095, 8190  # what such an array holds, at 8 and 4 bytes each


def dense_sources(
    plan: NetworkPlan, summary: SplitPlan, integers: IntegerNetwork | None, names: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the C file of each node and of the sink, and why some would not fit some processor.

    Such a file refuses to compile for that processor.
    """
    sources, warnings, levels = [], [], plan.placement.levels
    flags = [roles(level) for level in levels]
    slots = [level.touches for level in levels]
    for node, (own_routes, cost) in enumerate(
        zip(routes(plan), (*summary.nodes, summary.sink), strict=True)
    ):
        if len(own_routes) > _MAX_ROUTES:
            raise InputError(
                f"{names[node]}.c would receive {len(own_routes):,} runs of values, and the most "
                f"is {_MAX_ROUTES:,}; raise --packet-size, or use --protocol owner"
            )
        kept = [np.flatnonzero(each[node]) for each in slots]
        own_roles = np.concatenate([f[node, k] for f, k in zip(flags, kept, strict=True)])
        text = "\n".join(_node_source(plan, integers, node, kept, own_roles, own_routes))
        for processor, warning in (
            ("__AVR__", _avr_warning(len(own_routes), len(own_roles))),
            ("__thumb__", _cortex_warning(plan, cost)),
        ):
            if warning:
                warnings.append(f"{names[node]}.c {warning}")
                text = f'#ifdef {processor}\n#error "{warnings[-1]}"\n#endif\n{text}'
        sources.append(text)
    return sources, warnings


def _cortex_warning(plan: NetworkPlan, cost: NodeCost) -> str | None:
    flash, ram = cortex_extra_bytes(plan.network, plan.precision)
    for kind, extra, used, limit in (
        ("flash", flash, cost.flash_bytes, cost.flash_limit_bytes),
        ("RAM", ram, cost.ram_bytes, cost.ram_limit_bytes),
    ):
        if limit and used + extra > limit:
            return (
                f"fits its node on an AVR, but on a Cortex-M needs up to {extra:,} B more {kind}; "
                f"for that, plan it with --{kind.lower()} {limit - extra}"
            )
    return None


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
    yield '#include "umbel_dense_tables.h"\n'
    yield defines(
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
    yield table("struct level", "levels", map(row, levels))
    yield table("uint8_t", "roles", own_roles)
    yield table("struct route", "routes", map(row, own_routes), filler=row([0] * 6))
    yield table("umbel_sum", "biases", by_slot("bias"))
    if integers:
        yield table("uint16_t", "multipliers", by_slot("multiplier"))
        yield table("uint8_t", "shifts", by_slot("shift"))
    yield from _weights(streams)
    yield from _activations(plan, integers)
    yield '#include "umbel_dense.h"\n'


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
        yield table("uint8_t", f"weights_{number}", bank)
    cases = [f"if (bank == {n}) return FLASH_BYTE(weights_{n}, offset);" for n in range(last)]
    ending = f"return FLASH_BYTE(weights_{last}, offset);"
    yield function(
        "uint8_t weight_byte(uint16_t bank, uint16_t offset)", [*(cases or ["(void)bank;"]), ending]
    )


def _activations(plan: NetworkPlan, integers: IntegerNetwork | None) -> Iterator[str]:
    cases = []
    for level, layer in enumerate(plan.network.layers, start=1):
        if not integers:
            form = ACTIVATIONS[layer.activation.name].c.format(
                alpha=literal(layer.activation.alpha)
            )
            cases.append(f"if (level == {level}) return {form};")
        elif (curve := integers.layers[level - 1].table) is not None:
            yield table("uint8_t", f"curve_{level}", curve + 128)
            cases.append(
                f"if (level == {level}) return (int8_t)(FLASH_BYTE(curve_{level}, x + 128) - 128);"
            )
    head = "umbel_value activate(uint8_t level, umbel_value x)"
    yield function(head, [*(cases or ["(void)level;"]), "return x;"])
