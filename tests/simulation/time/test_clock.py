"""A ServerApp that sends by itself sees each reply at its simulated time, however it waits."""

import pytest

import umbel
from tests.apps import fleet_file
from tests.simulation.time.loops import ERRATIC, LOOPS, UNEVEN

# Client i takes 10 ** i seconds.
THREE = "\n".join(f'[[device]]\nname = "d{i}"\ncompute = {10**i}' for i in range(3))


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_each_device_gives_updates_at_its_own_pace(make_app, loop):
    app = make_app(main=loop)
    result = app.simulate(fleet=fleet_file(THREE))
    assert (2 in {c for r in result.rounds for c in r.participants}) == (2 in app.notes("seen")[0])
    seen = app.notes("seen")[0][:40]
    assert (seen.count(0), seen.count(1), seen.count(2)) == (37, 3, 0)


@pytest.mark.parametrize("has_fleet", [False, True])
@pytest.mark.parametrize("name", ["spinning", "threads"])
def test_asynchronous_loop_repeats_on_any_number_of_workers(make_app, name, has_fleet):
    app = make_app(train=ERRATIC, main=LOOPS[name])
    options = {"fleet": fleet_file(UNEVEN) if has_fleet else None, "client_cpus": 0.1}
    one, many = (app.simulate(6, workers=count, **options) for count in (1, 4))
    assert (one.weights_sha256, one.simulated_seconds) == (
        many.weights_sha256,
        many.simulated_seconds,
    )
    assert [(r.clients, r.failed, r.upload_bytes) for r in one.rounds] == [
        (r.clients, r.failed, r.upload_bytes) for r in many.rounds
    ]
    assert (None in app.notes("seen")[0]) == has_fleet


def test_apps_sleep_and_clocks_are_simulated_and_a_clients_are_real(make_app):
    app = make_app(
        top="from time import time as now",
        train="note('client', now())",
        main="""
        from timeit import default_timer

        def read():
            clocks = time.time, time.monotonic, time.perf_counter, default_timer
            return [clock() for clock in clocks] + [time.time_ns() / 1e9]

        note("times", read())
        time.sleep(86_400)
        grid.send_and_receive(ask(grid))
        note("times", read())
        """,
    )
    app.simulate(fleet=fleet_file(THREE))
    before, after = app.notes("times")
    assert before == [1.7e9, 0, 0, 0, 1.7e9]
    assert after == [start + 86_500 for start in before]
    assert app.notes("client")[0] == pytest.approx((app.path / "kit.py").stat().st_mtime, abs=600)


@pytest.mark.parametrize(
    "body",
    ["got += grid.pull_messages(ids)", "got += grid.pull_messages(ids); time.sleep(0.02)", "pass"],
)
def test_apps_own_deadline_is_met(make_app, body):
    app = make_app(
        main=f"""
        ids, got, end = grid.push_messages(ask(grid)), [], time.monotonic() + 5
        while time.monotonic() < end:
            {body}
        note("got", len(got + grid.pull_messages(ids)))
        """
    )
    assert app.simulate(fleet=fleet_file(THREE)).simulated_seconds == pytest.approx(5, abs=0.11)
    assert app.notes("got") == [1]


def test_monitor_thread_does_not_move_the_clock(make_app):
    main = """
    def monitor():
        while True:
            time.sleep(0.02)

    threading.Thread(target=monitor, daemon=True).start()
    for _ in range(2):
        grid.send_and_receive(ask(grid))
        compute(0.05)
    """
    assert make_app(main=main).simulate(fleet=fleet_file(THREE)).simulated_seconds == 200


def test_ttl_and_timeout_count_simulated_time_alone(make_app):
    app = make_app(
        train="""
        time.sleep(0.1)
        calls = context.state.setdefault("calls", MetricRecord({"count": 0}))
        metrics["count"] = calls["count"] = calls["count"] + 1
        metrics["num-examples"] = 0.001
        """,
        main="""
        note("replies", describe(grid.send_and_receive(ask(grid, ttl=0.05))))
        note("replies", describe(grid.send_and_receive(ask(grid), timeout=0.005)))
        note("replies", describe(grid.send_and_receive(ask(grid))))
        """,
    )
    result = app.simulate(fleet=fleet_file(THREE))
    counts = [[reply.get("count", "error") for reply in got] for got in app.notes("replies")]
    assert counts == [[1, 1, "error"], [2], [3, 2, 1]]
    assert [(r.simulated_seconds, r.failed, r.late, r.straggler) for r in result.rounds] == [
        (0.05, 1, (), 2),
        (0.005, 2, (1, 2), None),
        (0.1, 0, (), 2),
    ]


def test_client_that_hangs_on_the_host_stops_the_run(make_app):
    with pytest.raises(umbel.RunError, match=r"(?s)client 1 was stopped.*--host-timeout"):
        make_app(train="client == 1 and hang()").simulate(fleet=fleet_file(THREE), host_timeout=1)


def test_device_takes_one_call_at_a_time(make_app):
    main = "grid.push_messages(ask(grid)); grid.send_and_receive(ask(grid)[1:2] * 2)"
    assert make_app(main=main).simulate(fleet=fleet_file(THREE)).simulated_seconds == 30


def test_pushed_call_arrives_no_earlier_than_the_clients_last_one_predicts(make_app):
    app = make_app(
        train='metrics["num-examples"] = [5, 1, 1, 9][len(notes("at"))]',
        main="""
        for _ in range(4):
            ids = grid.push_messages(ask(grid)[:1])
            while not grid.pull_messages(ids):
                pass
            note("at", time.monotonic())
        """,
    )
    app.simulate(fleet=fleet_file(THREE))
    assert app.notes("at") == [5, 10, 11, 20]


def test_bytes_count_whichever_round_their_call_was_sent_in(make_app):
    main = """
    ids = [grid.push_messages(ask(grid, group_id=str(version)))[0] for version in range(4)]
    while ids:
        ids = ids[len(grid.pull_messages(ids)) :]
    """
    result = make_app(train="weights = np.zeros(12_500)", main=main).simulate(1)
    assert sum(r.upload_bytes for r in result.rounds) == pytest.approx(4 * 100_000, rel=0.01)


@pytest.mark.parametrize("pause", ["time.sleep(1)", "pass"])
def test_own_loop_sees_devices_come_and_go_and_can_wait_for_them(make_app, pause):
    app = make_app(
        main=f"""
        note("online", len(grid.get_node_ids()))
        while len(grid.get_node_ids()) < 4:
            {pause}
        note("replies", [reply.has_content() for reply in grid.send_and_receive(ask(grid))])
        """
    )
    app.simulate(fleet=fleet_file('device = [{name="a", count=4, compute=1, availability=0.4}]'))
    assert app.notes("online")[0] < 4
    assert app.notes("replies") == [[True] * 4]


def test_without_a_fleet_replies_have_come_when_the_app_has_slept(make_app):
    main = """
    for _ in range(3):
        ids = grid.push_messages(ask(grid))
        time.sleep(0.001)
        note("got", len(grid.pull_messages(ids)))
    """
    (app := make_app(main=main)).simulate(4)
    assert app.notes("got") == [4, 4, 4]


@pytest.mark.parametrize("is_daemon", [False, True])
def test_thread_that_sleeps_before_its_first_send_sleeps_in_simulated_time(make_app, is_daemon):
    main = f"""
    def serve():
        time.sleep(30)
        grid.send_and_receive(ask(grid)[:1])
        note("at", time.monotonic())

    threading.Thread(target=serve, daemon={is_daemon}).start()
    time.sleep(100)
    """
    (app := make_app(main=main)).simulate(fleet=fleet_file(THREE))
    assert app.notes("at") == [31]
