"""The paper's upper bound on the number of rounds. Real runs take far fewer."""

import numpy as np

from umbel.arrays import Floats
from umbel.planning.scenario import Scenario


def worst_case_rounds(scenario: Scenario, devices: Floats) -> Floats:
    """Return eq. 5, rounded up, for each count of devices."""
    gamma = 1 / devices if scenario.gamma is None else np.full(len(devices), scenario.gamma)
    scale = (1 + gamma / scenario.regularization) / (gamma * (1 - scenario.local_accuracy))
    rounds: Floats = np.maximum(1, np.ceil(scale * np.log(scale / scenario.gap)))
    return rounds
