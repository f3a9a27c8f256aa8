"""The nodes to split a network over: from a fleet file, or with no limits."""

from umbel.errors import InputError
from umbel.files import File
from umbel.fleet.file import read_fleet
from umbel.splitting.packets import MAX_NODES
from umbel.splitting.plan.plan import SplitNode


def plain_nodes(count: int) -> list[SplitNode]:
    """Return nodes named node-0, node-1 and so on, with unlimited memory."""
    return [SplitNode(name=f"node-{number}") for number in range(count)]


def fleet_nodes(
    source: File, count: int | None
) -> tuple[list[SplitNode], dict[int | str, str], list[str]]:
    """Return a fleet's nodes, the inputs that each senses (its `senses` trait), and remarks."""
    fleet = read_fleet(source)
    remarks = list(fleet.remarks)
    if count is None and fleet.size > MAX_NODES:
        raise InputError(f"{source} has {fleet.size:,} nodes; give --nodes, up to {MAX_NODES}")
    fleet = fleet if count is None else fleet.scaled_to(count, "--nodes")
    kinds = [kind for kind in fleet.kinds for _ in range(kind.count)]
    nodes = [
        SplitNode(name=name, flash_bytes=kind.flash_bytes, ram_bytes=kind.ram_bytes)
        for name, kind in zip(fleet.names, kinds, strict=True)
    ]
    senses: dict[int | str, str] = {
        number: str(kind.traits["senses"])
        for number, kind in enumerate(kinds)
        if "senses" in kind.traits
    }
    return nodes, senses, remarks
