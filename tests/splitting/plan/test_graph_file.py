import json
from pathlib import Path

import numpy as np
import pytest

from tests.splitting.cases import STORED
from tests.splitting.graph_cases import random_cuts
from tests.splitting.models.tflite_models import random_inputs, separable
from umbel.errors import InputError
from umbel.splitting.runtime.api import run_split
from umbel.splitting.search.api import cost_split

STORED_PLAN = json.loads((STORED / "plan-2.json").read_text())


def test_a_plan_in_format_2_still_runs_and_costs_the_same():
    example = json.loads((STORED / "plan-2-outputs.json").read_text())
    run = run_split(STORED / "plan-2.json", np.array(example["inputs"], "i1"), radio="memory")
    assert run.outputs.tolist() == example["outputs"]
    run.plan.save("again.json")
    assert json.loads(Path("again.json").read_text()) == STORED_PLAN


def test_a_graph_in_floats_is_saved_whole():
    plan = random_cuts(separable("float32"))
    plan.save("plan.json")
    inputs = random_inputs(2, plan.sizes[0], "float32")
    first, again = (run_split(each, inputs, radio="memory") for each in (plan, "plan.json"))
    assert np.array_equal(first.outputs, again.outputs)
    assert again.plan.nodes == plan.nodes


def edited(path, value):
    document = part = json.loads(json.dumps(STORED_PLAN))
    *keys, last = path
    for key in keys:
        part = part[key]
    part[last] = value
    Path("plan.json").write_text(json.dumps(document))
    return "plan.json"


def test_an_edited_cut_is_costed_anew():
    plan = cost_split(edited(["cuts", 0], {"by": "channels", "nodes": [1, 0], "sizes": [3, 1]}))
    assert (plan.cuts[0].by, plan.cuts[0].weights) == ("channels", (81, 27))
    assert plan.cost != STORED_PLAN["cost"]


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (["cuts"], [], "an entry for each"),
        (["cuts", 0, "sizes"], [1, 1], "add up to 12 rows"),
        (["cuts", 0, "nodes"], [0, 0], "a size for each of its nodes"),
        (["cuts", 0, "nodes"], [0, 2], "from 0 to 1"),
        (["sensed"], {"2": [0, 11, 0, 3]}, "each row and channel"),
        (["precision"], "float", "the model is quantised"),
        (["graph", "score_quantisation"], None, "only in part"),
        (["graph", "layers", 0, "weights"], "AAAA", "damaged"),
        (["graph", "layers", 0, "inputs"], [99], "does not exist"),
        (["graph", "layers", 0, "kind"], "oops()", "kind"),
        (["graph", "layers", 0, "low"], -300, "out of range"),
        (["graph", "layers", 0, "fixed_point", "shifts"], [0] * 4, "out of range"),
        (["graph", "layers", 0, "window", 1], [10**6, 1], "does not fit its input"),
        (["graph", "layers", 3, "shape"], [13, 6, 4], "does not fit its input"),
    ],
)
def test_a_damaged_plan_is_refused(path, value, cause):
    with pytest.raises(InputError, match=f"plan.json.*{cause}|{cause}.*plan.json"):
        cost_split(edited(path, value))
