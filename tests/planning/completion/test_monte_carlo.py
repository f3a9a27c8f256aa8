import pytest

import umbel


@pytest.mark.parametrize(
    "settings",
    [
        {"channel": "retransmit"},
        {"channel": "retransmit", "snr": -10, "regularization": 5, "gap": 0.5},
        {"channel": "blocks"},
        {"channel": "blocks", "coherence": "0.1ms", "snr_up": 0},
    ],
)
def test_monte_carlo_agrees_with_the_formulas(settings):
    plan = umbel.plan(example_size=0, max_devices=12, check=True, **settings)
    check = plan.monte_carlo
    assert check.seconds == pytest.approx(plan.best.seconds, rel=2e-3)
    margin = plan.p95_seconds - plan.best.seconds
    assert check.p95_seconds - check.seconds == pytest.approx(margin, rel=0.15)
