"""An app may give `Strategy.start` its own wrapper of the Grid."""

import pytest

from tests.apps import fleet_file

FLEET = """
    [[device]]
    name = "quick"
    count = 3
    compute = "1s"

    [[device]]
    name = "slow"
    compute = "50s"
"""

MAIN = """
    class Wrapper:
        def __getattr__(self, name):
            return getattr(grid, name)

        def send_and_receive(self, messages, timeout):
            copies = [
                Message(m.content.copy(), m.metadata.dst_node_id, m.metadata.message_type)
                for m in messages
            ]
            {send}

    strategy = FedAvg(1.0, 0.0, min_train_nodes=1, min_available_nodes=1)
    strategy.start(Wrapper(), model(), 2)
"""

SENDS = {
    "together": "return grid.send_and_receive(copies, timeout=timeout)",
    "after a query": (
        "grid.send_and_receive([Message(RecordDict(), grid.get_node_ids()[0], 'query')]); "
        "return grid.send_and_receive(copies)"
    ),
    "one by one": "return [r for m in copies for r in grid.send_and_receive([m])]",
    "from threads": (
        "from concurrent.futures import ThreadPoolExecutor; "
        "return sum(ThreadPoolExecutor().map(lambda m: grid.send_and_receive([m]), copies), [])"
    ),
}


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
def test_deadline_holds_for_a_wrapper_that_rebuilds_the_messages(make_app, send):
    app = make_app(main=MAIN.format(send=send))
    result = app.simulate(fleet=fleet_file(FLEET), deadline="10s")
    assert [(r.late, r.simulated_seconds) for r in result.rounds] == [((3,), 10)] * 2
    assert result.weights()["w"][0] == 2 * (0 + 1 + 2) / 3
