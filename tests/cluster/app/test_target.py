"""`--target` and `--clients-per-round` on a cluster."""

import json

import umbel
from tests.apps import run_umbel

MAIN = """
    def evaluate(round, arrays):
        return MetricRecord({"level": round})

    FedAvg(1, 0, 2, 0, 2).start(grid, model(), config["rounds"], evaluate_fn=evaluate)
    %s
"""


def test_aggregator_that_takes_over_after_the_target_does_not_train_on(make_app, make_lab):
    app = make_app(main=MAIN % "crash_once('crash')", train="note('trained', round)")
    lab = make_lab(app, "abc", rounds=9, flags=["--target", "level>=2"])
    lab.start_nodes()
    digest = lab.finish()
    assert (len(lab.terms()), set(app.notes("trained"))) == (2, {1, 2})
    simulated = app.simulate(3, run_config="rounds=9", target="level>=2")
    assert digest == simulated.weights_sha256
    assert umbel.cluster_status(lab.directory / "c").reached == simulated.reached
    assert "Target: met in round 2 by server.level 2" in lab.output_of("c")


def test_misspelt_target_fails_the_run_and_a_retry_may_mend_it(make_app, make_pair):
    app = make_app(main=MAIN % "", train="note('trained', round)")
    lab = make_pair(app, rounds=9)
    for flags, status, said in [
        (["--target", "levl>=3"], 2, 'did you mean "level"'),
        (["--target", "level>=3", "--retry"], 0, "met in round 3"),
    ]:
        lab.start_nodes(flags=flags)
        assert set(lab.wait_for_exit().values()) == {status}, lab.output_of("a")
        assert said in lab.output_of("b")
    assert sorted(app.notes("trained")) == [1, 1, 2, 2, 3, 3]


def test_local_cluster_gives_the_round(make_app):
    flags = ["--nodes", 2, "--ledger", "sqlite", "--run-config", "rounds=9", "--target", "level>1"]
    app = make_app(main=MAIN % "")
    done = run_umbel("cluster", "local", "lab", "--app", app.path, *flags, "--json")
    run = json.loads(done.stdout)
    assert (run["reached"]["round"], len(run["rounds"])) == (2, 2)
    assert run["reached"]["upload_bytes"] == sum(r["upload_bytes"] for r in run["rounds"])


def test_clients_a_round_are_set_by_a_flag(make_app):
    flags = ["--nodes", 3, "--ledger", "sqlite", "--clients-per-round", 1, "--json"]
    done = run_umbel("cluster", "local", "lab", "--app", make_app().path, *flags)
    assert [len(each["clients"]) for each in json.loads(done.stdout)["rounds"]] == [1, 1]
