import pytest

from tests.splitting.cases import random_plan
from tests.splitting.runtime.cases import examples_for
from umbel.errors import RunError
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.api import run_split
from umbel.splitting.search.api import plan_split


def test_a_dead_radio_is_reported_and_gives_no_answer():
    with pytest.raises(RunError, match="node-0, node-1 are still missing"):
        run_split(summarise(random_plan([4, 3, 2], 2)), radio="memory", loss="100%")


def test_training_on_motes_learns_digits(digits):
    _, (inputs, labels), _ = digits
    plan = plan_split([64, 12, 10], nodes=2, layout="tiling", packet_size=255)
    run = run_split(plan, (inputs, labels), examples=300, epochs=3, rate=0.05, radio="memory")
    assert run.losses[-1] < run.losses[0] / 2
    assert run.accuracy > 0.85


def test_training_that_diverges_is_reported():
    plan = random_plan([4, 3, 2], 2, activations=["identity"])
    examples = examples_for(plan, 20)
    with pytest.raises(RunError, match="lower"):
        run_split(
            summarise(plan), (examples.inputs, examples.targets), epochs=2, rate=100, radio="memory"
        )
