"""Files within their limit in bytes that ask for far more memory or work than their size."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import umbel
from tests.report.folders import DONE, round_, write_run
from tests.splitting.cases import STORED
from tests.test_files import READERS
from umbel import InputError, memory, scanning
from umbel.datasets.reader import read_dataset
from umbel.estimators import CoCoAClassifier
from umbel.fleet import matrix
from umbel.report.runs.readers import events as event_reader
from umbel.runs.jsonl import read_lines
from umbel.splitting.loading import load_network
from umbel.splitting.models import onnx_graph
from umbel.units import MB

HIGH_INDEX = "1 1:1 99999999:1\n-1 2:1\n"


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 20 * MB)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(scanning, "_BLOCK_CHARACTERS", 30)


def saved(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def save_model(steps, shape, constants=()):
    source = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    nodes = [helper.make_node(*step) for step in steps]
    model = helper.make_model(helper.make_graph(nodes, "g", [source], [], constants))
    Path("model.onnx").write_bytes(model.SerializeToString())
    return "model.onnx"


@pytest.mark.parametrize("option", ["-v", "-d"])
def test_command_under_a_ulimit_refuses_a_model_that_does_not_fit(option):
    command = f'ulimit {option} 3000000; exec "$0" -m umbel cocoa {saved("d.svm", HIGH_INDEX)}'
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread reserves addresses
    done = subprocess.run(
        ["sh", "-c", command, sys.executable], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 2
    assert "99,999,999 features of d.svm needs more memory (about 4.8 GB)" in done.stderr


def test_free_memory_is_within_the_cgroup(monkeypatch):
    monkeypatch.setattr(memory, "unused_bytes", lambda: [10**12, 1234])
    assert memory.free_bytes() == 1234


def test_memory_error_in_a_parser_names_the_file(monkeypatch):
    monkeypatch.setattr(tomllib, "loads", lambda text: bytearray(2**62))
    with pytest.raises(InputError, match=r"a\.toml needs more memory than is free"):
        umbel.plan(saved("a.toml", ""))


@pytest.mark.parametrize("name", READERS)
def test_endless_device_is_refused(name):
    Path(name).symlink_to("/dev/zero")
    with pytest.raises(InputError, match=f"{name} is a device"):
        READERS[name][1](name)


def test_endless_pipe_is_refused_before_it_fills_the_memory(little_memory):
    with (
        subprocess.Popen(["yes", "1,2"], stdout=subprocess.PIPE) as writer,
        pytest.raises(InputError, match="needs more memory than the 20 MB that is free"),
    ):
        read_dataset(f"/dev/fd/{writer.stdout.fileno()}")


def test_endless_line_of_a_log_is_refused(little_memory):
    with pytest.raises(InputError, match="a line of /dev/zero needs more memory"):
        list(read_lines(Path("/dev/zero")))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("matrix.csv", "1,2\n" * 100_001, "over 100,000 lines"),
        ("matrix.csv", "#\n" * 100_001, "over 100,000 lines"),
        ("matrix.csv", "0,1\n" + "1," * 20_000, "line 2 has over 20,000 values"),
        ("examples.csv", "1," * 10**6 + "1", "line 1 has over 1,000,000 values"),
        ("examples.csv", "1,2\n" * 300 + "1 " * (10**6 + 1), "line 301 has over 1,000,000 values"),
        ("scenario.toml", "a = [" + "1," * 10**6 + "]", "over 1,000,000 values, lists and tables"),
        ("config.toml", f"[a{'.b' * 9}]\n" * 120_000, "over 1,000,000 values, lists and tables"),
        ("scenario.toml", "snr = 0." + "1" * 50_000, "a number of over 4,300 digits"),
        ("config.toml", f"[{'a' * 1001}]\nb = 1", "section's name has over 1,000 characters"),
        ("plan.json", "[" + "[]," * (5 * 10**6) + "0]", "over 10,000,000 values, lists and tables"),
        (
            "ping.txt",
            "".join(f"PING h{n}\nicmp_seq=1 time=1 ms\n" for n in range(3000)),
            "over 3,000 nodes",
        ),
    ],
    ids=lambda text: text[:14],
)
def test_file_past_a_count_is_refused(name, text, cause):
    with pytest.raises(InputError, match=cause):
        READERS[name][1](saved(name, text))


def test_matrix_of_too_many_cells_is_refused(monkeypatch):
    monkeypatch.setattr(matrix, "MAX_CELLS", 50)
    with pytest.raises(InputError, match="over 50 cells"):
        umbel.describe_fleet(saved("matrix.csv", ("1," * 9 + "1\n") * 10))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("examples.csv", "1,2\n" * 10**6),
        ("examples.csv", "1 1:1\n" * 10**6),
        ("examples.csv", "1," * (4 * MB)),
        ("matrix.csv", ("1," * 499 + "1\n") * 500),
        ("fleet.toml", "a = [" + "[]," * 30_000 + "]"),
        ("fleet.toml", '[[device]]\nname = "a"\ncount = 10_000_000'),
        ("fleet.toml", f'[[device]]\nname = "{"a" * 10**5}"\ncount = 3001'),
        ("plan.json", "[" + "[]," * 400_000 + "0]"),
    ],
    ids=lambda text: text[:14],
)
def test_file_that_needs_more_than_the_free_memory_is_refused(little_memory, name, text):
    with pytest.raises(InputError, match=rf"{name}.* needs more memory .*than the 20 MB that is"):
        READERS[name][1](saved(name, text))


def test_error_quotes_only_the_ends_of_a_long_key():
    with pytest.raises(InputError, match=r'unknown key "a+ \.\.\. a+"; it may have') as caught:
        umbel.plan(saved("a.toml", "a" * MB + " = 1"))
    assert len(str(caught.value)) < 2000


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " ", " , "])
@pytest.mark.parametrize("label", ["yes", '"y\ne\ns"'])
@pytest.mark.parametrize("names", [["a", "b", "c"], ["2019", "2020", "c"]])
def test_table_of_many_blocks_is_read_whole(small_blocks, separator, label, names):
    rows = [[str(n), str(-n / 2), label if n == 50 else "no"] for n in range(90)]
    odd = [[""], names, ["1", "2"], ["Total", "1", "2"]]
    lines = [separator.join(row) for row in (names, *rows[:30], *odd, *rows[30:])]
    found = read_dataset(saved("d.csv", "\n".join(lines)), header=True, skip_broken_rows=True)
    assert found.features.tolist() == [[n, -n / 2] for n in range(90)]
    assert found.labels.tolist() == ["no"] * 50 + ["yes"] + ["no"] * 39
    assert found.lines[[0, 29, 30, -1]].tolist() == [2, 31, 36, 95 + label.count("\n")]
    assert "1 broken row: line 34 has 2 values" in found.remarks[-1]


@pytest.mark.parametrize(("last", "shift"), [("b 1:7", 1), ("b 0:7", 0)])
def test_libsvm_of_many_blocks_has_one_first_index(small_blocks, last, shift):
    broken = ["a 2:1 1:1", "a 1:nan", "a 1:x", "a 100000001:1", "a 9999999999:1"] * 4
    lines = [*(f"a qid:3 {n}:{n}" for n in range(1, 30)), *broken, last]
    found = read_dataset(saved("d.svm", "\n".join(lines)), skip_broken_rows=True)
    expected = np.diag(np.arange(30.0))[1:, shift:]
    assert found.features.toarray().tolist() == [*expected.tolist(), [7] + [0] * (29 - shift)]
    assert found.labels.tolist() == ["a"] * 29 + ["b"]
    assert found.lines.tolist() == [*range(1, 30), 50]
    assert "skipped 20 broken rows: line 30 " in found.remarks[0]
    assert found.remarks[0].endswith('"1:x" is not index:value and 17 more')


@pytest.mark.parametrize("settings", [{"scale": False, "intercept": False}, {"scale": True}, {}])
def test_empty_columns_change_no_weight(settings):
    text = "1 1:1 {0}:2\n-1 2:1\n1 2:0.5 {0}:1\n"
    near, far = (
        umbel.train_cocoa(saved("d.svm", text.format(index)), 2, **settings)
        for index in (3, 50_000)
    )
    assert far.weights == pytest.approx([*near.weights[:2], *[0] * 49_997, near.weights[2]])
    assert (far.intercept, far.accuracy) == pytest.approx((near.intercept, near.accuracy))
    assert far.scenario.update_bits == 64 * (50_000 + settings.get("intercept", True))


def test_plan_for_a_high_index_needs_no_memory_for_it(little_memory):
    plan = umbel.plan(data=saved("d.svm", HIGH_INDEX))
    assert (plan.best.devices, plan.scenario.update_bits) == (1, 64 * 100_000_000)


def test_estimator_refuses_a_model_that_does_not_fit(little_memory):
    dataset = read_dataset(saved("d.svm", HIGH_INDEX))
    with pytest.raises(ValueError, match="the model needs more memory"):
        CoCoAClassifier().fit(dataset.features, dataset.labels)


def test_examples_that_a_wide_network_cannot_compute_at_once_are_refused(little_memory):
    plan = umbel.plan_split([2, 5000, 2], nodes=2, layout="vertical")
    data = saved("d.csv", "0.5,1.5,0\n1.5,2.5,1\n" * 500)
    with pytest.raises(InputError, match="1,000 examples for 5,004 neurons, needs more memory"):
        umbel.run_split(plan, data, radio="memory")
    assert len(umbel.run_split(plan, data, examples=2, radio="memory").outputs) == 2


def test_text_among_the_numbers_of_an_assignment_is_refused():
    file = saved("plan.json", json.dumps([[[0] * 500_000 + ["a" * MB]]]))
    with pytest.raises(InputError, match="must hold whole numbers"):
        umbel.cost_split(file)


def peak_bytes_of_refusal(read, cause):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_long_list_of_wrong_items_makes_only_one_error():
    plan = json.loads((STORED / "plan-1.json").read_text()) | {"classes": [0] * 100_000}
    file = saved("plan.json", json.dumps(plan))
    umbel.cost_split(STORED / "plan-1.json")  # for its imports
    assert peak_bytes_of_refusal(lambda: umbel.cost_split(file), "classes.0 of .* is 0") < 10 * MB
    events = write_run("run", [round_(1, [-1] * 100_000)]) / "events.jsonl"
    assert (
        peak_bytes_of_refusal(lambda: event_reader.LoggedEvents(events, []), '"clients.0"')
        < 10 * MB
    )


def test_log_of_too_many_damaged_lines_is_refused(monkeypatch):
    monkeypatch.setattr(event_reader, "MAX_DAMAGED_LINES", 5)
    with pytest.raises(InputError, match=r"events\.jsonl, line 2: "):
        umbel.write_report(write_run("run", [round_(1), *[{}] * 6, DONE]))


def test_csv_with_a_new_metric_in_every_round_is_refused():
    rounds = [round_(n, metrics={"train": {f"loss-{n}": 1}}) for n in range(10_001)]
    with pytest.raises(InputError, match="10,001 rounds of 10,001 metrics"):
        umbel.write_report(write_run("run", rounds), csv="metrics.csv")


def test_onnx_tensor_that_does_not_fit_is_refused(little_memory):
    file = save_model([("Transpose", ["x"], ["t"]), ("Add", ["x", "t"], ["y"])], [1, 3000])
    with pytest.raises(InputError, match=r"model\.onnx: Add .* needs more memory"):
        load_network(file, 0)


def test_onnx_product_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(onnx_graph, "MAX_MULTIPLICATIONS", 100**3 - 1)
    steps = [("Transpose", ["x"], ["t"]), ("Add", ["x", "t"], ["y"]), ("MatMul", ["y", "y"], ["z"])]
    with pytest.raises(InputError, match="over 999,999 multiplications"):
        load_network(save_model(steps, [1, 100]), 0)


def test_onnx_matrix_that_every_layer_shares_is_not_copied_for_each():
    weights = onnx.numpy_helper.from_array(np.eye(1000, dtype="f4"), "w")
    steps = [("MatMul", [f"y{n}" if n else "x", "w"], [f"y{n + 1}"]) for n in range(20)]
    with pytest.raises(InputError, match="6,000,000 weights or more"):
        load_network(save_model(steps, [1, 1000], [weights]), 0)


def test_onnx_bytes_beside_it_count_for_each_tensor_that_names_them():
    Path("w.bin").write_bytes(bytes(MB))
    tensors = [
        TensorProto(name=f"w{n}", data_type=TensorProto.UINT8, dims=[MB], data_location="EXTERNAL")
        for n in range(201)
    ]
    for tensor in tensors:
        tensor.external_data.add(key="location", value="w.bin")
    with pytest.raises(InputError, match="in files beside it is over 200 MB"):
        load_network(save_model([("Relu", ["x"], ["y"])], [1, 4], tensors), 0)


def test_onnx_fields_are_counted_at_any_depth(monkeypatch):
    monkeypatch.setattr(onnx_graph, "MAX_FIELDS", 1000)
    model = onnx.load(shutil.copyfile(STORED / "sklearn-regressor.onnx", "model.onnx"))
    assert load_network("model.onnx", 0)[0].layers
    model.graph.node[0].attribute.extend([onnx.AttributeProto()] * 1000)
    Path("model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="over 1,000 fields"):
        load_network("model.onnx", 0)
