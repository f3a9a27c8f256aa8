"""A cluster's measurements as a fleet file."""

import itertools

import tomli_w

from umbel.cluster.results import ClusterStatus, NodeStatus
from umbel.errors import RunError
from umbel.fleet.file import FORMAT_VERSION


def fleet_file(status: ClusterStatus) -> str:
    """What has not been measured is left out, so that the fleet's defaults stand in for it."""
    links = []
    for (i, source), (j, target) in itertools.permutations(enumerate(status.nodes), 2):
        if (loss := status.loss[i][j]) is not None:
            link = {"from": source.name, "to": target.name}
            if (latency := status.latency_ms[i][j]) is not None:
                link |= {"latency": f"{latency:.4g}ms", "jitter": f"{status.jitter_ms[i][j]:.3g}ms"}
            links.append(link | {"loss": f"{loss * 100:.3g}%"})
    if len(status.nodes) > 1 and not any("latency" in link for link in links):
        raise RunError("no latency has been measured yet; start the nodes, and try again")
    top: dict[str, object] = {"format": FORMAT_VERSION}
    if links and any(node.name == status.aggregator for node in status.nodes):
        top["aggregator"] = status.aggregator
    top |= _measured(server_time=_ms(status.server_seconds), commit_time=_ms(status.commit_seconds))
    parts = [tomli_w.dumps(top)]
    parts += ["[[device]]\n" + tomli_w.dumps(_device(node)) for node in status.nodes]
    parts += ["[[link]]\n" + tomli_w.dumps(link) for link in links]
    return "\n".join(parts)


def _device(node: NodeStatus) -> dict[str, object]:
    return _measured(
        name=node.name,
        compute=_ms(node.example_seconds),
        evaluate=_ms(node.evaluation_seconds),
        overhead=_ms(node.overhead_seconds),
        warmup=_ms(node.warmup_seconds),
        ram=node.ram_bytes and f"{node.ram_bytes / 2**20:.0f}MiB",
        uplink=node.uplink_bps and f"{node.uplink_bps / 1e6:.4g}Mbit/s",
        downlink=node.downlink_bps and f"{node.downlink_bps / 1e6:.4g}Mbit/s",
    )


def _ms(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds * 1000:.4g}ms"


def _measured(**figures: str | float | None) -> dict[str, object]:
    return {key: text for key, text in figures.items() if text}
