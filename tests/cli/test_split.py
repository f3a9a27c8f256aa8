import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.apps import run_umbel
from tests.splitting.cases import STORED
from tests.splitting.models.tflite_models import random_inputs, residual, run_litert
from umbel.cli.main import app
from umbel.splitting.search import figures

MODEL = STORED / "sklearn-classes.onnx"


def split(*arguments, status=0):
    done = CliRunner().invoke(app, ["split", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


@pytest.fixture
def data():
    rows = np.random.default_rng(0).normal(size=(12, 4)).round(3).tolist()
    lines = [",".join(map(str, [*row, "abc"[n % 3]])) for n, row in enumerate(rows)]
    Path("data.csv").write_text("\n".join(["w,x,y,z,kind", *lines]))
    return "data.csv"


def test_plan_prints_only_json_and_cost_reads_it_back():
    done = run_umbel(
        "split", "plan", "--layers", "6,4,2", "--nodes", 2, "--imbalance", 0, "--steps", 9, "--json"
    )
    plan = json.loads(done.stdout)
    assert [np.shape(layer) for layer in plan["assignment"]] == [(4, 6), (2, 4)]
    assert plan["lower_bound"] <= plan["cost"] == max(n["rx"] + n["tx"] for n in plan["nodes"])
    Path("printed.json").write_text(done.stdout)
    costed = split("cost", "printed.json", "--json", "--plot", "plan.html")
    assert json.loads(costed.stdout)["nodes"] == plan["nodes"]
    assert f"The cost is {plan['cost']}," in Path("plan.html").read_text()


def test_a_model_is_planned_trained_and_exported(data):
    planned = split(
        "plan",
        MODEL,
        "--fleet",
        "motes",
        "--nodes",
        2,
        "--sensors",
        "mote-1=0-1",
        "--steps",
        99,
        "--out",
        "plan.json",
    )
    assert "of 131,072" in planned.stdout
    training = ["--data", data, "--epochs", 2, "--radio", "memory"]
    assert "Backward Tx" in split("run", "plan.json", *training, "--out", "trained.json").stdout
    first = json.loads(split("run", "plan.json", *training, "--json").stdout)
    again = json.loads(split("run", "trained.json", "--data", data, "--json").stdout)
    np.testing.assert_allclose(again["outputs"], first["outputs"], atol=1e-5)
    exported = split("export", "trained.json", "--precision", "int8", "--data", data)
    assert "node_1.c  mote-1" in exported.stdout
    assert Path("firmware/sink.c").is_file()


def test_a_semantic_split_is_saved_as_a_plan(data):
    study = ["semantic", MODEL, "--data", data, "--sensors", 2, "--steps", 20]
    assert "low-rank" in split(*study, "--plot", "page.html").stdout
    assert "Values sent against accuracy" in Path("page.html").read_text()
    assert "The whole network has an accuracy of" in Path("page.html").read_text()
    split(*study, "--method", "low-rank", "--values", 3, "--out", "plan.json")
    assert json.loads(split("cost", "plan.json", "--json").stdout)["nodes"][-1]["rx"] == 3
    assert "one plan" in split(*study, "--out", "other.json", status=2).stderr


@pytest.mark.parametrize(
    "command",
    [
        ["run", "plan.json", "--radio", "memory"],
        ["export", "plan.json", "--precision", "int8"],
        ["semantic", MODEL, "--sensors", 2, "--method", "prune"],
    ],
)
def test_the_flags_of_a_data_file_reach_its_reader(command, data):
    split("plan", MODEL, "--nodes", 2, "--layout", "vertical", "--out", "plan.json")
    assert (
        "examples of 3 inputs"
        in split(*command, "--data", data, "--drop", "w", "--label", "kind", status=2).stderr
    )


def test_the_figures_and_the_tradeoff_are_drawn(monkeypatch):
    monkeypatch.setattr(figures, "_FIG_5_STARTS", 2)
    assert "Fig. 4" in split("figures", "--plot", "paper.html").stdout
    assert all(f"<h2>Fig. {n}." in Path("paper.html").read_text() for n in (3, 4, 5))
    table = split(
        "tradeoff", "--layers", "8,4,2", "--nodes", "1,2", "--seconds", 0.2, "--plot", "t.html"
    )
    assert "Horizontal" in table.stdout
    assert "Communication against memory" in Path("t.html").read_text()


def test_the_fire_alarm_runs_over_udp():
    assert "a fire alarm alarm" in " ".join(split("demo").stdout.split())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["plan", "--nodes", 2], "either a model's file or --layers"),
        (["plan", "--layers", "4,x", "--nodes", 2], '--layers is "4,x"'),
        (["plan", "--layers", "4", "--nodes", 2], "two or more sizes"),
        (["plan", "--layers", "4,2", "--nodes", 2, "--out", "mine.json"], "exists already"),
        (["run", "mine.json"], "is not a plan"),
        (["run", MODEL], "is not JSON"),
        (["export", STORED / "plan-1.json", "--out", "mine.json"], "exists already"),
    ],
)
def test_bad_input_gets_one_message_and_loses_nothing(arguments, cause):
    Path("mine.json").write_text("[]")
    assert cause in split(*arguments, status=2).stderr
    assert Path("mine.json").read_text() == "[]"


def test_a_tflite_model_is_planned_drawn_run_and_exported():
    file, inputs = residual(), random_inputs(2, 216)
    np.save("inputs.npy", inputs)
    limits = ["--fleet", "motes", "--nodes", 2, "--layout", "rows"]
    planned = split("plan", file, *limits, "--out", "plan.json", "--plot", "plan.html")
    assert "rows mote-0, mote-1" in " ".join(planned.stdout.split())
    assert "An inference takes" in planned.stdout
    assert "mote-0: 6, mote-1: 6" in Path("plan.html").read_text()
    assert json.loads(split("cost", "plan.json", "--json").stdout)["cuts"][0]["sizes"] == [6, 6]
    run = split("run", "plan.json", "--data", "inputs.npy", "--radio", "memory", "--json")
    assert json.loads(run.stdout)["outputs"] == run_litert(file, inputs).tolist()
    assert "examples/node_1" in split("export", "plan.json", "--library").stdout
    study = split("semantic", file, "--data", "inputs.npy", "--sensors", 2, status=2)
    assert "only dense networks" in study.stderr
