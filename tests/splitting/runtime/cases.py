"""What the tests of this folder share."""

import numpy as np

from umbel.splitting.models.examples import ExampleSet

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def examples_for(plan, count=2):
    rng, sizes = np.random.default_rng(1), plan.network.sizes
    return ExampleSet(rng.normal(size=(count, sizes[0])), rng.dirichlet(np.ones(sizes[-1]), count))
