from pathlib import Path

import numpy as np
import pytest

from tests.splitting.cases import random_plan
from tests.splitting.graph_cases import random_cuts
from tests.splitting.models.tflite_models import random_inputs, residual, run_litert
from umbel.errors import InputError
from umbel.splitting.loading import open_plan
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.api import run_split

IMAGES = random_inputs(3, 216).reshape(3, 12, 6, 3)


def run(array):
    np.save("inputs.npy", array)
    return run_split(random_cuts(residual()), "inputs.npy", radio="memory")


@pytest.mark.parametrize(
    "saved",
    [IMAGES, IMAGES.reshape(3, -1), IMAGES[:, None], np.asfortranarray(IMAGES), IMAGES[0]],
    ids=["images", "rows", "batches-of-one", "fortran", "one-image"],
)
def test_int8_is_the_models_own_values_however_it_was_saved(saved):
    outputs = run(saved).outputs
    assert outputs.tolist() == run_litert("model.tflite", IMAGES)[: saved.size // 216].tolist()


@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_floats_are_real_numbers_in_and_out(dtype):
    network = open_plan(random_cuts(residual())).network
    outputs = run(network.input_quantisation.decode(IMAGES).astype(dtype)).outputs
    assert np.array_equal(
        outputs, network.output_quantisation.decode(run_litert("model.tflite", IMAGES))
    )


def test_a_dense_network_takes_int8_as_plain_numbers():
    plan, inputs = random_plan([216, 2], 2), IMAGES.reshape(3, -1)
    np.save("inputs.npy", IMAGES)
    found = run_split(summarise(plan), "inputs.npy", radio="memory").outputs
    np.testing.assert_allclose(found, plan.network(inputs.astype(float)), atol=1e-4)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (IMAGES.transpose(0, 3, 1, 2), r"\(3, 12, 6\), and the model takes \(12, 6, 3\)"),
        (IMAGES.astype(int), "outside the model's .* save them as int8"),
        (IMAGES[:, :5], "3 examples of 90 inputs"),
        (IMAGES[:0], "0 examples"),
        (np.full((1, 216), np.nan), "not finite"),
        (np.array([{"a": 1}]), "not an array of numbers"),
        (np.array(["text"]), "holds <U4"),
    ],
)
def test_an_array_that_does_not_suit_the_model_is_refused(saved, cause):
    with pytest.raises(InputError, match=cause):
        run(saved)


def test_a_damaged_file_is_refused():
    np.save("whole.npy", IMAGES)
    plan, whole = random_cuts(residual()), Path("whole.npy").read_bytes()
    for content in (b"", whole[:40], whole[:-1], whole.replace(b"(3, 12", b"(9999,"), b"1,2\n"):
        Path("cut.npy").write_bytes(content)
        with pytest.raises(InputError, match=r"cut\.npy is not an array"):
            run_split(plan, "cut.npy", radio="memory")
