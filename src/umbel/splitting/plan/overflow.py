"""Says by how much a plan exceeds its nodes' flash or RAM."""

import math
from collections.abc import Sequence

from umbel.errors import InputError
from umbel.splitting.plan.plan import SplitNode
from umbel.splitting.plan.results import SplitPlan
from umbel.units import format_count, format_some


def describe_overflow(plan: SplitPlan) -> list[str]:
    """Return a sentence for flash and one for RAM, if some node has too little of it."""
    flash = _shortfall([(n.name, n.flash_bytes, n.flash_limit_bytes) for n in plan.nodes], "flash")
    return flash + _shortfall([(n.name, n.ram_bytes, n.ram_limit_bytes) for n in plan.nodes], "RAM")


def check_fits(plan: SplitPlan, *, has_private_inputs: bool = False) -> None:
    """Raise `InputError`, with the shortfall and the fixes, if the plan does not fit its nodes."""
    if lacking := describe_overflow(plan):
        fixes = ["use more nodes", "use a smaller network" if plan.cuts else "prune the network"]
        if has_private_inputs:
            fixes.append("leave out --private-inputs")
        if plan.precision == "float":
            fixes.append("use --precision int8")
        if plan.layout != "best":
            fixes.append("use --layout best")
        raise InputError(
            f"the network does not fit on {format_count(len(plan.nodes), 'node')}: "
            f"{'; '.join(lacking)}. To make it fit, {', or '.join(fixes)}"
        )


def check_room(nodes: Sequence[SplitNode], flash_bytes: int, ram_bytes: int) -> None:
    """Raise `InputError` if no node has even the flash and the RAM that an empty node needs."""
    for kind, fixed, largest in (
        ("flash", flash_bytes, max(node.flash_bytes or math.inf for node in nodes)),
        ("RAM", ram_bytes, max(node.ram_bytes or math.inf for node in nodes)),
    ):
        if largest < fixed:
            raise InputError(
                f"a node needs {fixed:,} B of {kind} before it holds any weight, and the largest "
                f"has {fixed - largest:,.0f} B too little; use larger nodes"
            )


def _shortfall(uses: Sequence[tuple[str, int, int | None]], kind: str) -> list[str]:
    over = [
        (used - limit, name, used, limit) for name, used, limit in uses if limit and used > limit
    ]
    if not over:
        return []
    lack, name, used, limit = max(over, key=lambda each: each[0])
    text = f"{name} needs {used:,} B of {kind} and has {limit:,} B, which is {lack:,} B too little"
    if others := [each[1] for each in over if each[1] != name]:
        text += f" (with {format_some(others, 3)}, {sum(each[0] for each in over):,} B in all)"
    return [text]
