"""The mod and the wrapper under plain `flwr run`, with its SuperLink and Ray."""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.isolation import loopback_only, quiet_environment

CLIENT = """
    from umbel.stock import profile_mod

    app = ClientApp(mods=[profile_mod])

    @app.query()
    def warm_up(message, context):
        return Message(RecordDict(), reply_to=message)

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        data = fill(50)
        time.sleep(0 if client == 1 else 4)  # a slow device
        metrics = MetricRecord({"num-examples": 1, "client": client})
        return Message(RecordDict({"arrays": model(), "metrics": metrics}), reply_to=message)
"""
MAIN = """
    from umbel.stock import SelectByResponseTime

    wait_until(lambda: len(list(grid.get_node_ids())) == 3)
    grid.send_and_receive(ask(grid, "query"))
    strategy = SelectByResponseTime(FedAvg(0.1, 0, min_train_nodes=1), select="latency")
    result = strategy.start(grid, model(), num_rounds=6)
    report = {
        "clients": [metrics["client"] for metrics in result.train_metrics_clientapp.values()],
        "seconds": sorted(strategy.response_seconds.values()),
        "profiles": list(strategy.profiles.values()),
    }
    Path(os.environ["HOME"], "report.json").write_text(json.dumps(report))
"""


def stop_all_that_live_in(home):
    """`flwr run` leaves its SuperLink behind, in a session of its own."""
    started = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("HOME") == home:
                process.kill()
                started.append(process)
    psutil.wait_procs(started, 10)


def test_wrapper_tries_each_node_and_then_keeps_to_the_quick_one_and_the_mod_reports(make_app):
    app = make_app(client=CLIENT, main=MAIN)
    flwr = Path(sys.executable).with_name("flwr")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's socket paths must be short
        environment = quiet_environment(Path(home)) | {"TMPDIR": home}
        environment["PATH"] = f"{flwr.parent}:{environment['PATH']}"
        run = [flwr, "run", app.path, "--stream", "--federation-config", "num-supernodes=3"]
        try:
            subprocess.run([*loopback_only(), *run], env=environment, check=True, timeout=240)
            report = json.loads(Path(home, "report.json").read_text())
        finally:
            stop_all_that_live_in(home)
    assert (sorted(report["clients"][:3]), report["clients"][3:]) == ([0, 1, 2], [1, 1, 1])
    assert report["seconds"][1] >= 4
    assert [profile["peak_ram_bytes"] >= 45e6 for profile in report["profiles"]] == [True] * 3
    assert sorted(profile["wall_seconds"] >= 4 for profile in report["profiles"]) == [0, 1, 1]
