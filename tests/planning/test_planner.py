import umbel


def test_deadline_gets_the_fewest_devices_on_average_and_in_95_percent_of_runs():
    at_five = umbel.plan().curve[4].seconds
    deadline = umbel.plan(deadline=at_five + 0.1).deadline
    assert (deadline.devices, deadline.p95_devices) == (5, 6)
    assert umbel.plan(deadline="1min").deadline.devices is None


def test_best_count_beyond_100_is_found_unless_a_limit_is_given():
    plan, wide = umbel.plan(compute_cost=0.01), umbel.plan(compute_cost=0.01, max_devices=5000)
    assert 100 < plan.best.devices == wide.best.devices < plan.scenario.max_devices
    assert plan.remarks == ()
    assert umbel.plan(compute_cost=0.01, max_devices=100).best.devices == 100


def test_best_count_at_the_limit_is_remarked_on():
    assert "raise --max-devices" in umbel.plan(max_devices=3).remarks[0]
    assert umbel.plan(examples=3, max_devices=3, compute_cost=1).remarks == ()
