import numpy as np
import pytest

from tests.splitting.cases import random_plan
from umbel.errors import InputError
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.api import run_split


def run(labels, outputs, **settings):
    """Run a network that answers with the place of the 1 among its three inputs."""
    plan = random_plan([3, 3], 1, activations=["identity"])
    plan.network.layers[0].weights[:], plan.network.layers[0].bias[:] = np.eye(3) + 1e-6, 0
    return run_split(
        summarise(plan), (np.eye(3)[outputs * 6], labels * 6), radio="memory", **settings
    )


@pytest.mark.parametrize(
    ("labels", "outputs"),
    [([0, 2], [0, 2]), ([1, 2, 3], [0, 1, 2]), ([9, 10, 11], [0, 1, 2]), (list("abc"), [0, 1, 2])],
)
def test_labels_that_leave_no_doubt_are_matched(labels, outputs):
    assert run(labels, outputs).accuracy == 1


@pytest.mark.parametrize(
    ("labels", "outputs", "classes", "doubt"),
    [
        ([1, 2], [0, 1], [1, 2, 3], "only 1, 2, so it is unclear"),
        ([1, 2], [1, 2], [0, 1, 2], "only 1, 2, so it is unclear"),
        (["walk", "run", "sit"], [0, 1, 2], ["walk", "run", "sit"], "100% if for walk, run, sit"),
    ],
)
def test_a_doubt_is_named_and_classes_settle_it(labels, outputs, classes, doubt):
    unsure = run(labels, outputs)
    assert unsure.accuracy is None
    assert doubt in unsure.remarks[0]
    with pytest.raises(InputError, match=f"{doubt}.*--classes"):
        run(labels, outputs, epochs=1)
    assert run(labels, outputs, classes=classes).accuracy == 1


def test_classes_must_name_every_output_once():
    with pytest.raises(InputError, match="give 3 different labels"):
        run([0, 1], [0, 1], classes=[0, 1, 1.0])
