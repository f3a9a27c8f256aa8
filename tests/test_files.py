import os
import threading
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto, helper

import umbel
from tests.splitting.cases import STORED
from umbel import InputError, files, formats
from umbel.flower.app.project import read_config
from umbel.splitting.loading import load_network
from umbel.units import format_bytes

LIMITS = [value for value in vars(files).values() if isinstance(value, files.FileLimit)]
READERS = {
    "config.toml": (files.SETTINGS, lambda file: read_config(file, "--run-config")),
    "scenario.toml": (files.SETTINGS, umbel.plan),
    "fleet.toml": (files.FLEET, umbel.describe_fleet),
    "matrix.csv": (files.MATRIX, umbel.describe_fleet),
    "ping.txt": (files.PINGS, lambda file: umbel.import_pings([("a", file)])),
    "examples.csv": (files.EXAMPLES, umbel.train_cocoa),
    "model.json": (files.LINEAR_MODEL, lambda file: umbel.predict(file, "new.csv")),
    "model.onnx": (files.NETWORK, lambda file: umbel.plan_split(file, nodes=2)),
    "plan.json": (files.PLAN, umbel.run_split),
}
TAKERS_OF_PATHS = [
    umbel.describe_fleet,
    umbel.plan,
    umbel.train_cocoa,
    lambda path: umbel.predict(path, path),
    umbel.run_split,
    umbel.cluster_status,
    lambda path: umbel.plan(fleet=path),
    lambda path: umbel.plan_split([4, 2], fleet=path),
    lambda path: umbel.import_pings([("a", path)]),
    lambda path: umbel.run_node("node", path),
]


@pytest.mark.parametrize("name", READERS)
def test_file_over_its_limit_is_refused(name):
    limit, read = READERS[name]
    with Path(name).open("wb") as file:
        file.truncate(limit.max_bytes + 1)  # a hole, which takes no room on the disk
    with pytest.raises(InputError, match=f"{name} is over .* the most for {limit.kind}"):
        read(name)


def test_pipe_is_read_up_to_the_limit():
    def read(content):
        writer = threading.Thread(target=Path("pipe").write_bytes, args=[content])
        writer.start()
        try:
            return files.read_bytes(Path("pipe"), files.FileLimit("a test", 4))
        finally:
            writer.join()

    os.mkfifo("pipe")
    assert read(b"1234") == b"1234"
    with pytest.raises(InputError, match="pipe is over 4 B"):
        read(b"12345")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["", "0", "é", "€", "5 µs, 20 °C", "\x1b[2Jé", "# coding: cp1252\nZoë", "1,2\n" * 999 + "é"],
    ids=lambda text: ascii(text[-8:]),
)
def test_text_reads_back_however_little_of_it_shows_the_encoding(text, encoding):
    Path("a.txt").write_text(text, encoding=encoding)
    assert files.read_text(Path("a.txt"), files.SETTINGS) == text


@pytest.mark.parametrize("content", [b"PK\x03\x04\x00", b"\x81\x8d", "1,2".encode("utf-16-le")])
def test_bytes_that_are_no_text_are_refused(content):
    Path("a.txt").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.txt is not text"):
        files.read_text(Path("a.txt"), files.SETTINGS)


def test_docs_give_every_limit():
    page = (Path(__file__).parents[1] / "docs/formats.md").read_text(encoding="utf-8")
    for limit in LIMITS:
        assert f"| {format_bytes(limit.max_bytes)} |" in page
    assert f"| {formats.MAX_KEY_PARTS} parts |" in page


@pytest.mark.parametrize("take", TAKERS_OF_PATHS)
@pytest.mark.parametrize("path", [3, b"file", "a\0b", "~$book.csv", "x" * 300, "."], ids=repr)
def test_what_is_no_file_is_bad_input(take, path):
    with pytest.raises(InputError):
        take(path)


def test_folders_may_have_spaces_accents_and_signs():
    (folder := Path("Zoë's données #1 (100%?)")).mkdir()
    (folder / "~$mes durées.csv").write_text("a,b\n0,5\n7,0\n")
    (folder / "parc.toml").write_text("[latency]\nfile = '.\\~$mes durées.csv'\n", "utf-16")
    assert umbel.describe_fleet(folder / "parc.toml").latency_ms == ((0, 5), (7, 0))

    model = onnx.load(STORED / "sklearn-regressor.onnx")
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    beside = {"location": "poids é.bin", "size_threshold": 0}
    onnx.save(model, folder / "modèle.onnx", save_as_external_data=True, **beside)
    plan = umbel.plan_split(folder / "modèle.onnx", nodes=2, layout="vertical")
    plan.save(folder / "plan é.json")
    assert umbel.cost_split(folder / "plan é.json").cost == plan.cost
    assert "sink.c" in umbel.export_split(folder / "plan é.json", folder / "en C").files


def test_file_that_cannot_be_written_whole_is_not_left():
    with pytest.raises(TypeError):
        files.write_new("plan.json", b"not text")
    assert not Path("plan.json").exists()


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([("Relu", ["x"], ["y"]), ("Relu", ["y"], ["y"])], 'computes "y" twice'),
        ([("Relu", ["x"], [f"y{n}"]) for n in range(5001)], "5,001 operators"),
        ([("Transpose", ["x"], ["t"]), ("Add", ["x", "t"], ["y"])], "over 500,000,000 values"),
    ],
    ids=["cycle", "operators", "broadcast"],
)
def test_small_onnx_file_cannot_ask_for_endless_work(steps, cause):
    source = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 50_000])
    graph = helper.make_graph([helper.make_node(*step) for step in steps], "g", [source], [])
    onnx.save(helper.make_model(graph), "model.onnx")
    with pytest.raises(InputError, match=cause):
        load_network("model.onnx", 0)
