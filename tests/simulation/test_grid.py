"""The Grid behaves as Flower's does for a ServerApp that sends messages by itself."""

import pytest
from flwr.common.constant import ErrorCode

import umbel


def test_messages_for_one_node_run_one_at_a_time_and_in_order(make_app):
    app = make_app(
        train="""
        calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
        time.sleep(0.01)
        metrics["count"] = calls["count"] = calls["count"] + 1
        """,
        main="""
        messages = [ask(grid)[0] for _ in range(9)]
        note("replies", describe(grid.send_and_receive(messages)))
        """,
    )
    app.simulate(1, client_cpus=0.1, client_memory="1MB")
    assert [reply["count"] for reply in app.notes("replies")[0]] == list(range(1, 10))


def test_each_client_gets_the_arrays_that_were_meant_for_it(make_app):
    app = make_app(
        train="metrics['got'] = weights[0].item() - client",
        main="""
        for step in range(3):
            messages = ask(grid)
            for index, message in enumerate(messages):
                if index % 7 < 3:
                    arrays = model(np.full(3, index + step + 0.0))
                    message.content = RecordDict({**message.content, "arrays": arrays})
            note("got", [reply["got"] for reply in describe(grid.send_and_receive(messages))])
        """,
    )
    app.simulate(200)
    assert app.notes("got") == [[(i + s) * (i % 7 < 3) for i in range(200)] for s in range(3)]


def test_error_reply_of_a_client_reaches_the_server_as_it_is(make_app):
    app = make_app(
        train="if client: return Message(Error(42, 'battery low'), reply_to=message)",
        main="note('replies', describe(grid.send_and_receive(ask(grid))))",
    )
    assert app.simulate(2).rounds[0].failed == 1
    assert app.notes("replies")[0][1] == {"code": 42, "reason": "battery low"}


def test_pushed_messages_are_pulled_once_each(make_app):
    app = make_app(
        train="wait_until(lambda: notes('go'))",
        main="""
        ids = list(grid.push_messages(ask(grid)))
        note("early", len(grid.pull_messages(ids)))
        note("go")
        replies = []
        wait_until(lambda: replies.extend(grid.pull_messages(ids)) or len(replies) == 3)
        note("answered", sorted(r.metadata.reply_to_message_id for r in replies) == ids)
        note("late", len(grid.pull_messages(ids)))
        """,
    )
    app.simulate(3)
    assert [app.notes(name) for name in ("early", "answered", "late")] == [[0], [True], [0]]


def test_grid_serves_many_threads(make_app):
    app = make_app(
        main="""
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            replies = pool.map(lambda message: grid.send_and_receive([message])[0], ask(grid))
        note("clients", [reply["client"] for reply in describe(replies)])
        """
    )
    app.simulate(60)
    assert app.notes("clients") == [list(range(60))]


def test_custom_loop_has_rounds_and_keeps_the_weights_in_its_state(make_app):
    app = make_app(
        main="""
        for number in range(3):
            replies = grid.send_and_receive(ask(grid)[number:])
        context.state["parameters"] = replies[-1].content["arrays"]
        """
    )
    result = app.simulate(3)
    assert [r.clients for r in result.rounds] == [(0, 1, 2), (1, 2), (2,)]
    assert result.weights()["w"].tolist() == [2, 2, 2]


def test_loop_that_leaves_no_weights_says_how_to(make_app):
    result = make_app(main="grid.send_and_receive(ask(grid))").simulate(1)
    assert result.weights_sha256 is None
    with pytest.raises(umbel.RunError, match=r"context\.state"):
        result.weights()


def test_grid_answers_unknown_nodes_and_ids_as_flowers_does(make_app):
    app = make_app(
        main="""
        note("status", [node.status for node in grid.get_nodes()])
        stray = Message(RecordDict(), 5, "train")
        note("ids", len(grid.push_messages([stray])))
        note("replies", len(grid.send_and_receive([stray, *ask(grid)])))
        (reply,) = grid.pull_messages(["never sent"])
        note("unknown", [reply.metadata.reply_to_message_id, reply.error.code])
        """
    )
    app.simulate(2)
    assert app.notes("status") == [["online", "online"]]
    assert (app.notes("ids"), app.notes("replies")) == ([0], [2])
    assert app.notes("unknown") == [["never sent", ErrorCode.MESSAGE_UNAVAILABLE]]
    assert "there is no node 5" in app.observer.output


def test_run_whose_training_reaches_no_node_is_an_error(make_app):
    with pytest.raises(umbel.RunError, match="there is no node 5"):
        make_app(main="grid.send_and_receive([Message(RecordDict(), 5, 'train')])").simulate(9)
