from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.splitting.cases import FEW_STEPS, plans, problem_of
from umbel.splitting.search.api import plan_split
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.cp_sat import solve
from umbel.splitting.search.lower_bound import lower_bound


@settings(max_examples=30)
@given(plans(max_width=3, max_layers=4, max_nodes=3), st.sampled_from([0.03, 0.5]))
def test_the_bound_never_passes_the_optimum_of_a_deep_network(plan, imbalance):
    problem = problem_of(plan, imbalance=imbalance)
    assume(problem.weights)
    assert solve(problem, lower_bound(problem), SearchBudget())[0] is None


def test_the_bound_proves_a_pipeline_optimal():
    plan = plan_split([2, 25, 25, 25, 2], nodes=2, steps=FEW_STEPS)
    assert plan.cost == plan.lower_bound == 27
