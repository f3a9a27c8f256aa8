"""The paper's fire alarm (Section VI): two light sensors, one or two brains, and an actuator.

A "brain" is the paper's word for a node that holds weights. The network has N = 3 and L = 2. Its
third input is a constant that the first brain supplies, and its outputs stand for darkness, a lamp
and a fire. The actuator is the sink, and knows the right answers in training.
"""

from contextlib import closing
from dataclasses import replace

import numpy as np

from umbel.splitting.models.activations import Activation
from umbel.splitting.models.examples import ExampleSet
from umbel.splitting.models.labels import predicted_classes
from umbel.splitting.models.network import DenseNetwork
from umbel.splitting.plan.placement import WeightPlacement
from umbel.splitting.plan.plan import NetworkPlan, SplitNode
from umbel.splitting.runtime.mote_config import RoundCommand, RoundKind
from umbel.splitting.runtime.results import FireAlarm
from umbel.splitting.runtime.runner import infer, start_motes, train

_DARK, _LAMP, _FIRE = range(3)
_PATTERNS = {(0.0, 0.0): _DARK, (1.0, 0.0): _LAMP, (0.0, 1.0): _LAMP, (1.0, 1.0): _FIRE}
_SCENES = {
    "night": (0.05, 0.1),
    "a lamp on the left": (0.9, 0.15),
    "a lamp on the right": (0.1, 0.95),
    "a fire": (0.95, 0.9),
}
_ITERATIONS, _RATE = 100, 0.2


def fire_alarm(brains: int, kind: str, loss: float) -> FireAlarm:
    """Run the experiment's four phases (discover, gather, train, operate), and count packets."""
    lights = np.array([*_PATTERNS, *_SCENES.values()])
    examples = ExampleSet(
        np.column_stack([lights, np.ones(len(lights))]), np.eye(3)[list(_PATTERNS.values())], True
    )
    patterns, scenes = range(len(_PATTERNS)), range(len(_PATTERNS), len(lights))
    packets: dict[str, int] = {}
    with closing(start_motes(_plan(brains), examples, kind, loss, seed=0)) as radio:

        def end_of(phase: str) -> None:
            counters = [report.counters for report in radio.reports()]
            total = sum(t.packets + t.resent_packets + t.control_packets for t in counters)
            packets[phase] = total - sum(packets.values())

        radio.run_round(RoundCommand(RoundKind.DISCOVER))
        end_of("discover")
        for pattern in patterns:
            radio.run_round(RoundCommand(RoundKind.GATHER, pattern))
        end_of("gather")
        losses = tuple(train(radio, patterns, _RATE) for _ in range(_ITERATIONS))
        end_of("train")
        sounds = (predicted_classes(infer(radio, scenes)) == _FIRE).tolist()
        end_of("operate")
    return FireAlarm(
        layout="centralised" if brains == 1 else "distributed",
        alarms=tuple(zip(_SCENES, sounds, strict=True)),
        losses=losses,
        packets=packets,
    )


def _plan(brains: int) -> NetworkPlan:
    names = ["sensor-0", "sensor-1", *(f"brain-{number}" for number in range(brains))]
    first, last = 2, len(names) - 1
    return NetworkPlan(
        network=replace(DenseNetwork.random((3, 3, 3), 0, Activation("tanh")), head="softmax"),
        placement=WeightPlacement(
            nodes=len(names),
            assignment=(np.full((3, 3), first), np.full((3, 3), last)),
            sensors=np.array([0, 1, first]),
        ),
        nodes=tuple(SplitNode(name=name) for name in names),
        layout="horizontal",
    )
