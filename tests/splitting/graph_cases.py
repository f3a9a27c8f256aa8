"""Plans with random cuts, for the models of tflite_models.py."""

from pathlib import Path

import numpy as np

from umbel.splitting.models.graph import Region
from umbel.splitting.models.tflite_file import read_tflite
from umbel.splitting.plan.cuts import Cut, GraphPlacement
from umbel.splitting.plan.nodes import plain_nodes
from umbel.splitting.plan.plan import GraphPlan
from umbel.splitting.plan.summary import summarise


def random_cuts(file, nodes=3, seed=0, packet_bytes=29):
    """Cut each layer anyhow. The first node senses the first row or channel of the input."""
    network = read_tflite(Path(file).read_bytes(), file)[0]
    rng = np.random.default_rng(seed)

    def cut(shape):
        chosen = rng.permutation(nodes)[: rng.integers(1, nodes + 1)].tolist()
        axis = str(rng.choice(["rows", "channels"])) if shape.rows > 1 else "channels"
        return Cut.of(shape, axis, chosen, rng.uniform(0.3, 1, len(chosen)).tolist())

    rows, _, channels = network.input_shape
    sensed = {0: Region(0, 1, 0, channels), nodes: Region(1, rows, 0, channels)}
    if rows == 1:
        sensed = {0: Region(0, 1, 0, 1), nodes: Region(0, 1, 1, channels)}
    cuts = tuple(cut(layer.shape) for layer in network.layers)
    return summarise(
        GraphPlan(
            network=network,
            placement=GraphPlacement(nodes=nodes, cuts=cuts, sensed=sensed),
            nodes=tuple(plain_nodes(nodes)),
            precision="int8" if network.is_int8 else "float",
            packet_bytes=packet_bytes,
            layout="given",
        )
    )
