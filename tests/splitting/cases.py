"""Networks and placements for the tests."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from umbel.splitting.models.activations import ACTIVATIONS, DEFAULT_ALPHAS, Activation
from umbel.splitting.models.network import DenseLayer, DenseNetwork
from umbel.splitting.plan.footprint import ByteCosts
from umbel.splitting.plan.nodes import plain_nodes
from umbel.splitting.plan.placement import WeightPlacement
from umbel.splitting.plan.plan import NetworkPlan
from umbel.splitting.search.problem import PlacementProblem

STORED = Path(__file__).parent / "stored"
REFERENCE = json.loads((STORED / "reference.json").read_text())


def random_plan(
    sizes,
    nodes,
    *,
    seed=0,
    kept=1.0,
    activations=("tanh",),
    head=None,
    senses=False,
    owners=False,
    precision="float",
    packet_bytes=29,
):
    """A random network, with each weight on a random node."""
    rng, layers, assignment = np.random.default_rng(seed), [], []
    for depth, shape in enumerate((b, a) for a, b in pairwise(sizes)):
        mask = rng.random(shape) < kept
        weights = np.where(mask, rng.normal(0, shape[1] ** -0.5, shape), 0).astype("f4")
        name = activations[depth % len(activations)]
        activation = Activation(name, 0.25 if name in DEFAULT_ALPHAS else 0.0)
        layers.append(DenseLayer(weights, rng.normal(0, 0.5, shape[0]).astype("f4"), activation))
        assignment.append(np.where(mask, rng.integers(nodes, size=shape), -1))
    return NetworkPlan(
        network=DenseNetwork(tuple(layers), head),
        placement=WeightPlacement(
            nodes=nodes,
            assignment=tuple(assignment),
            sensors=rng.integers(-1, nodes if senses else 0, sizes[0]),
            owners=tuple(rng.integers(nodes, size=size) for size in sizes[1:]) if owners else None,
        ),
        nodes=tuple(plain_nodes(nodes)),
        precision=precision,
        packet_bytes=packet_bytes,
        layout="given",
    )


def plans(max_width=9, max_layers=3, max_nodes=5):
    return st.builds(
        random_plan,
        st.lists(st.integers(1, max_width), min_size=2, max_size=max_layers + 1),
        st.integers(1, max_nodes),
        seed=st.integers(0, 10**6),
        kept=st.sampled_from([1.0, 0.7, 0.3]),
        activations=st.permutations(list(ACTIVATIONS)),
        head=st.sampled_from([None, "softmax", "log_softmax"]),
        senses=st.booleans(),
        owners=st.booleans(),
        packet_bytes=st.sampled_from([20, 29, 127]),
    )


def problem_of(plan, flash=np.inf, ram=np.inf, **settings):
    return PlacementProblem(
        masks=plan.network.masks,
        byte_costs=ByteCosts.of(plan.network, plan.precision, plan.packet_bytes),
        flash_limits=np.full(len(plan.nodes), float(flash)),
        ram_limits=np.full(len(plan.nodes), float(ram)),
        sensors=plan.placement.sensors,
        has_owners=plan.placement.owners is not None,
        **settings,
    )


FEW_STEPS = 20_000
