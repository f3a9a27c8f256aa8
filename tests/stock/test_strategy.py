import pytest
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

import umbel
from umbel.stock import SelectByResponseTime


def test_utility_wrapper_leaves_no_node_out(make_app):
    app = make_app(
        main="""
        from umbel.stock import SelectByResponseTime

        SelectByResponseTime(FedAvg(0.34, 0)).start(grid, model(), num_rounds=15)
        """
    )
    rounds = app.simulate(6).rounds
    for part in (rounds[:3], rounds[3:]):
        assert {client for finished in part for client in finished.clients} == set(range(6))


def test_wrapper_does_not_select_by_loss_under_differential_privacy():
    private = DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1, 1, 2)
    with pytest.raises(umbel.InputError, match=r'would leak.*select="latency"'):
        SelectByResponseTime(private, select="utility")
    assert SelectByResponseTime(private).strategy is private
    assert SelectByResponseTime(private, select="latency").strategy is private


def test_node_whose_first_call_failed_is_tried_again(make_app):
    app = make_app(
        train='assert not (client == 0 and first_time("fails"))',
        main="""
        from umbel.stock import SelectByResponseTime

        strategy = SelectByResponseTime(FedAvg(0.1, 0, min_train_nodes=1), select="latency")
        strategy.start(grid, model(), num_rounds=8)
        """,
    )
    assert any(finished.participants == (0,) for finished in app.simulate(3).rounds)
