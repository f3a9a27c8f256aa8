"""`umbel.plan_app` finds how many clients should train in a round."""

import json
import shlex
from pathlib import Path

import pytest

import umbel
from tests.apps import fleet_file, run_umbel
from umbel.cli.plan.tables import print_plan
from umbel.planning.findings import advised_command, speedup_findings

# A round with K clients gains K / (K + 2) of a step, and the server's link makes it last 1 + K / 8.
CLIENT = """
    app = ClientApp()

    @app.train()
    def train(message, context):
        content = {"arrays": model(np.zeros(1000)), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)
"""
SERVER = """
    from flwr.serverapp.strategy import FedAvg

    class Stepping(FedAvg):
        done = 0

        def aggregate_train(self, round, replies):
            count = len(list(replies))
            self.done += count / (count + 2)
            return None, MetricRecord({{"done": self.done}})

        {more}

    app = ServerApp()

    @app.main()
    def main(grid, context):
        Stepping(fraction_evaluate=0).start(grid, model(np.zeros(1)), 80)
"""


@pytest.fixture
def fleet():
    device = '[[device]]\nname = "d"\ncount = 16\ncompute = "1s"'
    return fleet_file(f'server_downlink = "512kbit/s"\n{device}')


def test_unchanged_app_gets_the_count_that_reaches_the_target_soonest(make_app, fleet):
    app = make_app(client=CLIENT, server=SERVER.format(more=""))
    plan = umbel.plan_app(app.path, fleet, "done>=20", repeats=2)
    assert (plan.best.devices, plan.target) == (4, "train done >= 20")
    assert plan.best.seconds == pytest.approx(45, rel=0.05)
    assert not Path("umbel-runs").exists()
    umbel.draw_plan(plan, "plan.html")
    assert "Train 4 clients a round" in Path("plan.html").read_text()


def test_target_out_of_reach_gives_the_best_reading(make_app, fleet):
    app = make_app(client=CLIENT, server=SERVER.format(more=""))
    with pytest.raises(umbel.RunError, match="the best reading was 40; ease --target"):
        umbel.plan_app(app.path, fleet, "done>=99", max_devices=2)


def test_unknown_metric_is_refused_with_the_known(make_app, fleet):
    app = make_app(client=CLIENT, server=SERVER.format(more=""))
    with pytest.raises(umbel.InputError, match=r'no number "accuracy".*it reports done'):
        umbel.plan_app(app.path, fleet, "accuracy>=1", max_devices=1)


def test_strategy_that_counts_for_itself_is_refused(make_app, fleet):
    more = "def configure_train(self, *a): return list(super().configure_train(*a))[:3]"
    app = make_app(client=CLIENT, server=SERVER.format(more=more))
    with pytest.raises(umbel.InputError, match="trained 3 clients when it was set to 16"):
        umbel.plan_app(app.path, fleet, "done>=20")


def test_advice_is_followed_with_a_flag(make_app, fleet):
    app = make_app(client=CLIENT, server=SERVER.format(more=""))
    result = app.simulate(fleet=fleet, target="done>=2.5", clients_per_round=4, out="run")
    assert [len(finished.clients) for finished in result.rounds] == [4] * 4
    with pytest.raises(umbel.InputError, match="--clients-per-round was 4 and is now not given"):
        app.simulate(fleet=fleet, out="run", resume=True)
    spare = app.simulate(fleet=fleet, target="done>=0.1", clients_per_round=4, over_select="50%")
    assert len(spare.rounds[0].clients) == 6
    with pytest.raises(umbel.InputError, match="more than the run's 16 clients"):
        app.simulate(fleet=fleet, clients_per_round=17)


def test_flag_is_refused_for_a_custom_loop(make_app):
    with pytest.raises(umbel.InputError, match="but --clients-per-round needs"):
        make_app(main="grid.send_and_receive(ask(grid))").simulate(3, clients_per_round=2)


def plan_averaging(make_app, strategy="FedAvg(1, 0)", device='uplink = "100kbit/s"'):
    """Plan for clients that each go a fifth of the way to weights of 1, on unequal devices."""
    app = make_app(
        train='weights = 0.8 * message.content["arrays"]["w"].numpy() + 0.2',
        main=f"""
        from flwr.serverapp.strategy import {strategy.partition("(")[0]}
        def test(_, arrays):
            return MetricRecord({{"done": float(arrays["w"].numpy().mean())}})
        strategy = {strategy}
        strategy.start(grid, model(np.zeros(2000, "f")), config["rounds"], evaluate_fn=test)
        """,
    )
    fleet = fleet_file(f'[[device]]\nname = "d"\ncount = 8\ncompute = "0.2s"\n{device}')
    options = {"max_devices": 2, "repeats": 2, "run_config": {"rounds": 40}}
    return umbel.plan_app(app.path, fleet, "done>=0.8", **options)


def test_command_for_the_flags_that_help_repeats_their_pilot(make_app, capsys):
    plan = plan_averaging(make_app)
    buffer, compress, both = plan.speedups
    assert (buffer.flags, buffer.devices, both.flags) == (
        "--buffer 1",
        2,
        "--buffer 1 --compress 4bit",
    )
    assert (compress.verdict, compress.gain) == ("helps", pytest.approx(2.9, abs=0.2))
    assert not any(pilot.flags for pilot in plan.evidence.pilots)

    print_plan(plan)
    *_, sentence, _, _, command = capsys.readouterr().out.splitlines()
    assert sentence.startswith("--compress 4bit would help")
    advised = next(each for each in plan.speedups if each.command == command.strip())
    assert advised.compress
    result = json.loads(run_umbel(*shlex.split(command)[1:], "--json").stdout)
    assert result["reached"]["simulated_seconds"] == pytest.approx(
        advised.pilots[0].simulated_seconds
    )
    umbel.draw_plan(plan, "plan.html")
    assert "--clients-per-round 2 --buffer 1 --compress 4bit" in Path("plan.html").read_text()


def test_plan_says_which_flag_is_refused_and_which_gains_nothing(make_app):
    wrapper = "DifferentialPrivacyServerSideFixedClipping(FedAvg(1, 0), 1e-9, 100, 2)"
    plan = plan_averaging(make_app, wrapper, device="")
    assert [each.verdict for each in plan.speedups] == ["refused", "no-gain"]
    assert plan.speedups[0].command is None
    assert "--buffer 1 is refused for this app: Differential" in speedup_findings(plan)[0]
    assert advised_command(plan) == plan.command
