import numpy as np
import pytest

from tests.splitting.graph_cases import random_cuts
from tests.splitting.models.tflite_models import MODELS, random_inputs, residual, run_litert
from umbel.errors import InputError
from umbel.splitting.runtime.api import run_split


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("model", MODELS)
def test_motes_give_litert_outputs_with_any_cuts_and_under_loss(model, dtype):
    file = model(dtype)
    for seed in range(5):
        plan = random_cuts(file, nodes=2 + seed, seed=seed)
        inputs = random_inputs(2, plan.sizes[0], dtype)
        run, expected = run_split(plan, inputs, radio="memory", loss=0.2), run_litert(file, inputs)
        tolerance = 1e-5 if dtype == "float32" else int(model.__name__ == "separable")
        np.testing.assert_allclose(run.outputs.astype(float), expected, 0, tolerance)
        for mote, node in zip((*run.motes, run.sink), (*plan.nodes, plan.sink), strict=True):
            assert (mote.rx, mote.tx) == (2 * node.rx, 2 * node.tx)


def test_processes_over_udp_give_litert_outputs():
    plan = random_cuts(file := residual())
    inputs = random_inputs(2, plan.sizes[0])
    run = run_split(plan, inputs, loss=0.05)
    assert (run.outputs.dtype, run.largest_error) == (np.int8, 0)
    assert np.array_equal(run.outputs, run_litert(file, inputs))


def test_a_graph_is_not_trained():
    with pytest.raises(InputError, match="only dense networks"):
        run_split(random_cuts(residual()), np.zeros((1, 216)), epochs=1)
