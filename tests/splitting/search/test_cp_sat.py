import itertools
import math

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.splitting.cases import plans, problem_of
from umbel.splitting.plan.placement import WeightPlacement
from umbel.splitting.search.baselines import to_assignment
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.cp_sat import solve
from umbel.splitting.search.lower_bound import lower_bound


@settings(max_examples=40)
@given(
    plans(max_width=2, max_layers=2, max_nodes=2),
    st.sampled_from([0, 0.5]),
    st.sampled_from([0, 9]),
)
def test_the_solver_and_the_bound_agree_with_trying_everything(plan, memory_weight, imbalance):
    problem = problem_of(plan, memory_weight=memory_weight, imbalance=imbalance)
    neurons = sum(plan.network.sizes[1:]) if problem.has_owners else 0
    assume(problem.weights and problem.weights + neurons <= 9)
    scores = []
    for choice in itertools.product(range(problem.nodes), repeat=problem.weights + neurons):
        holders, owners = np.split(np.array(choice), [problem.weights])
        cuts = np.cumsum(plan.network.sizes[1:-1], dtype=int)
        placement = WeightPlacement(
            nodes=problem.nodes,
            assignment=tuple(to_assignment(problem.masks, holders)),
            sensors=problem.sensors,
            owners=tuple(np.split(owners, cuts)) if neurons else None,
        )
        scores.append(problem.score(placement))
    placement, bound = solve(problem, math.inf, SearchBudget())
    assert problem.score(placement) == min(scores) == (0, bound)
    assert lower_bound(problem) <= bound
