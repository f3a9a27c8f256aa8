"""Calls to clients that are slow, die, come back or send bad replies."""

from tests.cluster.lab import stateful_app


def test_deadline_cuts_off_a_client_which_then_keeps_its_old_state(make_app, make_pair):
    train = """
        record = context.state.setdefault("calls", MetricRecord({"count": 0}))
        record["count"] += 1
        note("calls", [client, round, record["count"], context.node_config.get("site")])
        if (client, round) == (1, 2): hang()
        if (client, round) == (1, 3): os.kill(os.getpid(), signal.SIGSEGV)
        if (client, round) == (1, 4): raise ValueError("no \\x1b[2J data")
    """
    lab = make_pair(make_app(train=train), rounds=5, flags=["--deadline", "2s"])
    lab.start_nodes("a")
    lab.start_nodes("b", flags=["--node-config", 'site="roof"'])
    lab.finish()
    counts = [call[1:] for call in lab.app.notes("calls") if call[0] == 1]
    assert counts == [[1, 1, "roof"]] + [[n, 2, "roof"] for n in (2, 3, 4, 5)]
    assert [event["late"] for event in lab.events("a", "round")] == [[], [1], [], [], []]
    assert "killed by SIGSEGV" in lab.output_of("a")
    assert all(r"ValueError: no \x1b[2J data" in lab.output_of(name) for name in "ab")


def test_aggregator_can_be_spared_the_training(make_app, make_pair):
    lab = make_pair(make_app(), flags=["--no-aggregator-training"])
    lab.start_nodes()
    lab.finish()
    assert lab.clients_by_round() == {1: [1], 2: [1], 3: [1]}


def test_client_dies_and_rejoins_and_a_slow_one_is_waited_for(make_app, make_lab):
    train = (
        'if (client, round) == (2, 2): note("dying"); hang()\n'
        "        if (client, round) == (1, 2): wait_until(lambda: notes('slow enough'))"
    )
    lab = make_lab(stateful_app(make_app, needs=1, train=train), "a", "bc", rounds=6)
    lab.allow(3)
    lab.start_nodes()
    lab.wait_until(lambda: lab.app.notes("dying"))
    lab.kill("c")
    # By then, b has trained for longer than it takes to give up a silent node.
    lab.wait_for_line("a", "client 2 is offline")
    lab.app.note("slow enough")
    lab.run_to(3)
    lab.start_nodes("c")
    lab.wait_until(lambda: "c" in lab.view("a").table.online)
    lab.finish()
    clients = lab.clients_by_round()
    assert [clients[n] for n in (1, 2, 3, 6)] == [[0, 1, 2], [0, 1], [0, 1], [0, 1, 2]]


def test_client_that_comes_back_in_time_still_gets_its_call(make_app, make_lab):
    train = 'if (client, round) == (1, 2) and first_time("dying"): hang()'
    lab = make_lab(stateful_app(make_app, needs=2, train=train), "a", "b")
    lab.start_nodes()
    lab.wait_until((lab.app.path / "notes" / "dying").exists)
    lab.start_nodes("b")
    assert lab.finish() == lab.simulated()


def test_reply_that_is_malformed_or_too_large_costs_only_its_sender(make_app, make_lab):
    top = "from umbel.flower.codec import wire; encode = wire.encode"
    train = """
        wire.encode = encode
        if (client, round) == (1, 1):
            wire.encode = lambda body: encode(body)._replace(parts=[b"not protobuf"])
        if (client, round) == (1, 2):
            weights = np.zeros(100_000)
    """
    lab = make_lab(make_app(top=top, train=train), "a", "b")
    settings = lab.directory / "a" / "node.toml"
    settings.write_text(settings.read_text().replace("4GB", "100kB"))
    lab.start_nodes()
    lab.finish()
    assert lab.clients_by_round() == {1: [0], 2: [0], 3: [0, 1]}
    assert "client 1 sent a reply that is malformed" in lab.output_of("a")
    assert "has 800 kB, and message_limit in the node.toml of a is 100 kB" in lab.output_of("a")
