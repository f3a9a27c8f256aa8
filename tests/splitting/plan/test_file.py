import json
from pathlib import Path

import numpy as np
import pytest

from tests.splitting.cases import STORED
from umbel.errors import InputError
from umbel.splitting.runtime.api import run_split
from umbel.splitting.search.api import cost_split

STORED_PLAN = json.loads((STORED / "plan-1.json").read_text())


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ([], "must list"),
        ([[[0, 1], [0]]], "differ in length"),
        ([[[0, 1]], [[0, 1]]], "each with 1 node numbers"),
        ([[[0, 0.5]]], "whole numbers"),
        ([[[0, -2]]], "whole numbers"),
        ([[["0"]]], "whole numbers"),
        ([5], "a row for each output"),
    ],
)
def test_a_malformed_assignment_is_refused(assignment, cause):
    with pytest.raises(InputError, match=cause):
        cost_split(assignment)


def test_a_plan_in_format_1_still_runs_and_costs_the_same():
    example = json.loads((STORED / "plan-1-outputs.json").read_text())
    run = run_split(STORED / "plan-1.json", example["inputs"], radio="memory")
    np.testing.assert_allclose(run.outputs, example["outputs"], atol=1e-5)
    assert run.plan.cost == STORED_PLAN["cost"]
    run.plan.save("again.json")
    assert json.loads(Path("again.json").read_text()) == STORED_PLAN


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_edited_assignment_is_costed_anew(encoding):
    together = [np.minimum(layer, 0).tolist() for layer in STORED_PLAN["assignment"]]
    Path("plan.json").write_text(
        json.dumps(STORED_PLAN | {"assignment": together}, indent=2), encoding
    )
    assert cost_split("plan.json").nodes[1].weights == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 3}, "upgrade Umbel"),
        ({"nodes": STORED_PLAN["nodes"][:1]}, "from -1 to 0"),
        ({"assignment": [[[-1] * 3] * 4, [[0] * 4] * 2]}, "not zero"),
        ({"assignment": STORED_PLAN["assignment"][:1], "owners": None}, "differ in length"),
        ({"owners": [[0], [0]]}, '"owners"'),
        ({"packet_bytes": "29; oops()"}, "is '29; oops.*valid integer.*plan it again"),
        ({"node": []}, 'has the unknown key "node"; did you mean "nodes"'),
        ({"layers": [STORED_PLAN["layers"][0]] * 2}, "damaged"),
        (
            {"layers": [layer | {"activation": "oops()"} for layer in STORED_PLAN["layers"]]},
            "no activation",
        ),
    ],
)
def test_a_damaged_plan_is_refused(change, cause):
    Path("plan.json").write_text(json.dumps(STORED_PLAN | change))
    with pytest.raises(InputError, match=f"plan.json.*{cause}"):
        cost_split("plan.json")
