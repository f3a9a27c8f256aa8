"""The nodes to split a network over: from a fleet file, or with no limits."""

import math

from umbel.errors import InputError
from umbel.files import File
from umbel.fleet.devices import DeviceKind
from umbel.fleet.file import read_fleet
from umbel.splitting.options import parse_non_negative
from umbel.splitting.packets import MAX_NODES
from umbel.splitting.plan.plan import SplitNode
from umbel.splitting.plan.timing import SplitDevice
from umbel.units import parse_bytes

_MICA2_MILLIWATTS = {"cpu_mw": 24, "tx_mw": 81, "rx_mw": 30}  # 8, 27 and 10 mA at 3 V


def plain_nodes(count: int) -> list[SplitNode]:
    """Return nodes named node-0, node-1 and so on, with unlimited memory."""
    return [SplitNode(name=f"node-{number}") for number in range(count)]


def choose_nodes(
    fleet: File | None,
    count: int | None,
    *,
    flash: int | str | None,
    ram: int | str | None,
    fewest: bool,
) -> tuple[list[SplitNode], dict[int | str, str], list[str]]:
    """Return the nodes that these flags ask for, the inputs that each senses, and remarks."""
    if fleet is not None:
        nodes, senses, remarks = _fleet_nodes(fleet, count)
    elif count or fewest:
        nodes, senses, remarks = plain_nodes(count or MAX_NODES), {}, []
    else:
        raise InputError("say where the network is to go: give --nodes or --fleet")
    for name, size in (("flash", flash), ("ram", ram)):
        if size is not None:
            change = {f"{name}_bytes": parse_bytes(size, f"--{name}")}
            nodes = [node.model_copy(update=change) for node in nodes]
    if fewest and not any(node.flash_bytes or node.ram_bytes for node in nodes):
        raise InputError("--fewest needs the nodes' memory; give --flash, --ram or a fleet with it")
    return nodes, senses, remarks


def _fleet_nodes(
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
        SplitNode(
            name=name, flash_bytes=kind.flash_bytes, ram_bytes=kind.ram_bytes, device=_device(kind)
        )
        for name, kind in zip(fleet.names, kinds, strict=True)
    ]
    senses: dict[int | str, str] = {
        number: str(kind.traits["senses"])
        for number, kind in enumerate(kinds)
        if "senses" in kind.traits
    }
    if missing := [key for key in _MICA2_MILLIWATTS if any(key not in k.traits for k in kinds)]:
        assumed = ", ".join(f"{key} = {_MICA2_MILLIWATTS[key]}" for key in missing)
        remarks.append(
            f"the energy assumes a Mica2's power where a device lacks the traits {assumed}"
        )
    return nodes, senses, remarks


def _device(kind: DeviceKind) -> SplitDevice:
    power = {key: kind.traits.get(key, usual) for key, usual in _MICA2_MILLIWATTS.items()}
    return SplitDevice(
        speed=kind.speed,
        uplink_bps=None if math.isinf(kind.uplink_bps) else kind.uplink_bps,
        downlink_bps=None if math.isinf(kind.downlink_bps) else kind.downlink_bps,
        latency_seconds=kind.latency_at(0),
        loss=kind.loss,
        **{key: parse_non_negative(mw, f"{key} of {kind.name}") for key, mw in power.items()},
    )
