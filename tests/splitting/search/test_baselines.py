import pytest

from tests.splitting.cases import REFERENCE
from umbel.splitting.search.api import cost_split, plan_split


@pytest.mark.parametrize("case", REFERENCE["dense"], ids=lambda c: f"{c['sizes'][0]}-{c['nodes']}")
def test_the_plain_layouts_match_the_reference(case):
    for layout, key in (("vertical", "row"), ("columns", "column"), ("horizontal", "pipeline")):
        plan = plan_split(case["sizes"], nodes=case["nodes"], layout=layout)
        assert {
            "max_comm": plan.cost,
            "objective_k1": cost_split(plan, memory_weight=1).cost,
            "max_memory": max(node.memory for node in plan.nodes),
            "total_rx": sum(node.rx for node in plan.nodes),
            "total_tx": sum(node.tx for node in plan.nodes),
            "weights_min_max": [f(node.weights for node in plan.nodes) for f in (min, max)],
            "sink_rx": plan.sink.rx,
        } == case[key]
