import json
import os
import shutil
import threading
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto, helper

import umbel
from tests.splitting.cases import STORED
from umbel import InputError, files, formats
from umbel.flower.app.project import read_config
from umbel.runs.folder import RunFolder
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
    "model.onnx": (files.NETWORK, lambda file: umbel.plan_split(file, nodes=2)),
    "plan.json": (files.PLAN, umbel.run_split),
}
TAKERS_OF_PATHS = [
    umbel.describe_fleet,
    umbel.plan,
    umbel.train_cocoa,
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


def test_docs_give_every_limit():
    page = (Path(__file__).parents[1] / "docs/formats.md").read_text(encoding="utf-8")
    for limit in LIMITS:
        assert f"| {format_bytes(limit.max_bytes)} |" in page
    assert f"| {formats.MAX_KEY_PARTS} parts |" in page


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "[" * 1000 + "]" * 1000, "nested too deeply"),
        ("a = " + "{a = " * 10**5, "nested too deeply"),
        ("a = " + ("{" + "a." * 99 + "a = ") * 200 + "1" + "}" * 200, "nested too deeply"),
        ("a." * 10**6 + "a = 1", "dotted key of over 100 parts"),
        ("[" + '"a" . ' * 10**5 + "a]", "dotted key of over 100 parts"),
        ("a = " + "9" * 5000, "over 4,300 digits"),
        ("a = 0x" + "f" * 5000, "over 4,300 digits"),
        ("a =\N{NO-BREAK SPACE}1", "line 1.*no-break space"),
        ("a = 1\nb = \N{LEFT DOUBLE QUOTATION MARK}x", "line 2.*left double quotation mark"),
    ],
    ids=lambda text: text[:12],
)
def test_toml_that_cannot_be_used_is_refused_with_its_cause(text, cause):
    Path("a.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        formats.read_toml(Path("a.toml"))


def test_nesting_up_to_the_limit_is_read():
    assert read_config("a." * 99 + "a=1", "--run-config") == {"a." * 99 + "a": 1}
    assert formats.parse_json("[" * 100 + "]" * 100)
    for depth, cause in ((102, "layer 1 of .assignment"), (10**5, "nested too deeply")):
        Path("plan.json").write_text("[" * depth + "]" * depth)
        with pytest.raises(InputError, match=cause):
            umbel.cost_split("plan.json")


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


@pytest.fixture
def run():
    stored = Path(__file__).parent / "simulation/stored/format-1/run"
    return RunFolder.open(shutil.copytree(stored, Path("run"), copy_function=shutil.copyfile))


@pytest.mark.parametrize("line", ["// a note", "[]", json.dumps({"event": "round", "round": "1"})])
def test_edited_events_are_refused_and_not_cut_off(run, line):
    file = run.path / "events.jsonl"
    file.write_text(edited := f"{line}\n{file.read_text()}")
    with pytest.raises(InputError, match=r"events\.jsonl, line 1: .*mend or delete"):
        run.rewind(2, is_trained=False)
    assert file.read_text() == edited
