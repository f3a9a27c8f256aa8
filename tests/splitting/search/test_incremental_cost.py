import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.splitting.cases import plans, problem_of
from umbel.splitting.search.incremental_cost import (
    IncrementalCost,
    SearchLimits,
    WeightGraph,
    move_weight,
    score_totals,
    to_placement,
)


@given(plans(), st.sampled_from([0, 0.5]), st.integers(0, 99))
def test_the_running_totals_follow_any_moves(plan, memory_weight, seed):
    byte_costs = problem_of(plan).byte_costs
    limits = {"flash": byte_costs.fixed_flash + 100, "ram": byte_costs.fixed_ram + 30}
    problem = problem_of(plan, memory_weight=memory_weight, imbalance=0, **limits)
    assume(problem.weights)
    graph, rng = WeightGraph.of(problem), np.random.default_rng(seed)
    state = IncrementalCost.of(graph, plan.placement)
    for _ in range(20):
        weight, to = int(rng.integers(problem.weights)), int(rng.integers(problem.nodes))
        if state.holder[weight] != to:
            move_weight(graph, state, weight, to, True)
    exact = problem.score(to_placement(problem, state.holder, state.owner))
    assert score_totals(state.totals, SearchLimits.of(problem), 0.0)[:2] == pytest.approx(exact)
