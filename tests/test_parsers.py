"""Two properties of each parser that Umbel has of its own.

What is written in any ordinary way reads back. Anything else is read, or refused as bad input.
"""

import json
import shutil
import tomllib
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import example, given
from hypothesis import strategies as st

import umbel
from tests.splitting.cases import STORED, plans
from umbel import InputError, units
from umbel.cluster.membership.addresses import read_address
from umbel.cluster.membership.node_folder import NodeFolder, read_endpoints
from umbel.datasets.reader import read_dataset
from umbel.fleet.matrix import read_matrix
from umbel.fleet.ping import read_pings
from umbel.flower.app.project import read_config, read_project
from umbel.planning.scenario import ScenarioSettings
from umbel.profiling.records import read_profiles
from umbel.runs.folder import RunFolder
from umbel.runs.target import read_target
from umbel.simulation.sweeps.grid import split_variation
from umbel.splitting.loading import load_network, open_plan
from umbel.splitting.packets import Packet
from umbel.splitting.plan.file import write_plan
from umbel.splitting.plan.sensors import sensor_of_each_input
from umbel.splitting.plan.summary import summarise

TESTS = Path(__file__).parent
MODEL = TESTS / "cocoa/stored/model-1.json"
FLEET = """
format = 1
aggregator = "b"
server_time = "2ms"
commit_time = 0.1
device = [
    { name = "a", speed = 2, ram = "1GB", loss = "1%", snr = 9, traits = { senses = "0-1" } },
    { name = "b", compute = "4ms", uplink = "1Mbit/s", latency = { 0s = "6ms", 1min = 0.3 } },
    { name = "c", count = 1, link_spread = 0.5, jitter = 0.1, evaluate = 0, overhead = 1 },
]
latency = [{ ms = [[0, 45, 9], [47, 0, "-"], [5, 6, 0]] }]
link = [{ at = "5min", from = "a", to = "b", latency = "400ms", loss = 0.1 }]
"""
PING = """PING b (192.0.2.2) 56(84) bytes of data.
64 bytes from 192.0.2.2: icmp_seq=1 ttl=64 time=7.12 ms
2 packets transmitted, 1 received, 50% packet loss, time 1001ms
rtt min/avg/max/mdev = 7.120/7.120/7.120/0.000 ms
"""
TEXTS = {
    "matrix": ("ms,a,b,c\na,0,4.5,9\nb,47,0,-\nc,5,6,0\n", umbel.describe_fleet),
    "ping": (PING, lambda file: umbel.import_pings([("a", file)])),
    "table": ("id;x;y;class\n1;0,5;2;a\n2;1,5;3;b\n3;-2;4;a\n4;1;1;b\n", read_dataset),
    "bare table": ("0.5 2 1\n1.5 3 0\n", lambda file: read_dataset(file, skip_broken_rows=True)),
    "mixed table": (
        "id,x,kind,class\n1,0.5,u,a\n2,,v,b\n3,-2,u,c\n4,1,,b\n5,2,v,a\n",
        lambda file: umbel.train_cocoa(file, max_rounds=3),
    ),
    "words": ("a,b,c\nu,v,p\nu,w,q\nt,w,p\n", lambda file: umbel.train_cocoa(file, max_rounds=3)),
    "new rows": ("room,heat\nlab,2.5\nhall,\n", lambda file: umbel.predict(MODEL, file)),
    "libsvm": ("+1 1:0.5 3:2\n-1 2:1\n", lambda file: read_dataset(file, skip_broken_rows=True)),
}
WORDS = {
    "--run-config": ('a=1 b.c="x" d=true', lambda text: read_config(text, "--run-config")),
    "--target": ("train.loss <= 2e-1", read_target),
    "--vary": ("""name=a,"b,c",'d' ,0.1""", lambda text: split_variation(text, "--vary")),
    "--node": ("[fd00::1]:7100", lambda text: read_address(text, "--node")),
    "--etcd": ("https://a:2379,http://127.0.0.1:1", lambda text: read_endpoints(text, "--etcd")),
    "--sensors": ("2x2", lambda text: sensor_of_each_input(text, 16, list("abcd"))),
    "--sensors 0=": ("0-3,8", lambda text: sensor_of_each_input({0: text}, 16, ["a"])),
}
QUANTITIES = {
    units.parse_seconds: {"": 1, "ms": 1e-3, "min": 60},
    units.parse_rate: {"": 1, "Mbit/s": 1e6, "kB/s": 8e3},
    units.parse_bits: {"": 1, "kbit": 1e3, "MiB": 2**23},
    units.parse_hertz: {"": 1, "GHz": 1e9},
    units.parse_number: {"": 1},
}

scraps = st.sampled_from(
    [*"\n\t ,;|\"'#:=.-+%e019[]\\\0é²٣\xa0\ufeff", "", "nan", "1e999", "1e-320", "9" * 5000, "\n\n"]
)
odd_values = st.sampled_from(
    [
        *(0, -1, 2, 0.5, True, 1e-300, 1e300, 10**30, 10**400, float("nan"), float("inf")),
        *("", "a", "a\0", "~nobody-at-all", "1e-300", "1e300", [], [[]], [1, "a"], {}, {"a": {}}),
    ]
)
savings = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
dialects = st.sampled_from(
    [(",", "."), (";", ","), ("\t", "."), ("\t", ","), (" ", "."), ("|", ".")]
)
hundredths = st.integers(1, 10**6).map(lambda number: number / 100)


@st.composite
def spliced(draw, sample):
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(sample)))
        scrap = draw(scraps if isinstance(sample, str) else st.binary(max_size=1))
        length = draw(st.sampled_from([0, 1, 2, 9])) if isinstance(sample, str) else len(scrap)
        sample = sample[:start] + scrap + sample[start + length :]
    return sample


def places(tree):
    for key in tree if isinstance(tree, dict) else range(min(len(tree), 3)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


@st.composite
def edited(draw, document):
    document = deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        found = list(places(document))
        parent, key = found[draw(st.integers(0, len(found) - 1))]
        if (value := draw(odd_values | st.just(...))) is ...:
            del parent[key]
        else:
            parent[key] = deepcopy(value)
    return document


def saved(text, saving=("utf-8", "\n"), name="mes données"):
    Path(name).write_text(text, encoding=saving[0], newline=saving[1])
    return Path(name)


def as_table(rows, dialect):
    separator, mark = dialect
    return "".join(separator.join(str(c).replace(".", mark) for c in row) + "\n" for row in rows)


def read_or_refused(read, given):
    """Any other exception fails the test."""
    try:
        return read(given)
    except InputError as error:
        message = str(error)
    assert len(message.split()) > 3
    return None


@given(st.sampled_from(list(QUANTITIES)), st.floats(1e-280, 1e280), st.data())
def test_quantity_reads_back(parse, number, data):
    unit, factor = data.draw(st.sampled_from(list(QUANTITIES[parse].items())))
    space = data.draw(st.sampled_from(["", " ", "\xa0"]))
    assert parse(f"{number}{space}{unit}", "it") == pytest.approx(number * factor, rel=1e-12, abs=0)


@given(spliced("1.5e3 k"))
def test_any_quantity_is_finite_or_refused(text):
    others = units.parse_bytes, units.parse_decibels, units.parse_share
    for parse in (*QUANTITIES, *others, lambda *given: units.parse_count(*given, maximum=10**6)):
        with suppress(InputError):
            assert abs(parse(text, "it")) < 1e301


@given(
    st.dictionaries(
        st.text("ab1_-", min_size=1, max_size=4),
        st.booleans()
        | st.integers()
        | st.floats(allow_nan=False)
        | st.text("aé =\"'\\#", max_size=6),
        min_size=1,
    ),
    savings,
)
def test_run_config_reads_back_from_pairs_and_from_a_file(config, saving):
    text = tomli_w.dumps(config)
    assert read_config(" ".join(text.splitlines()), "--run-config") == config
    assert read_config(saved(text, saving), "--run-config") == config


@given(st.integers(2, 5), dialects, savings, st.booleans(), st.data())
def test_matrix_reads_back(size, dialect, saving, has_names, data):
    ms = np.array(data.draw(st.lists(hundredths, min_size=size**2, max_size=size**2)))
    ms = ms.reshape(size, size) * (1 - np.eye(size))
    names, rows = ("Zürich", "oslo", "pi-3", "B", "são")[:size], ms.tolist()
    if has_names:
        rows = [["node", *names], *([name, *row] for name, row in zip(names, rows, strict=True))]
    matrix = read_matrix(saved(as_table(rows, dialect), saving), "ms")
    np.testing.assert_allclose(np.nan_to_num(matrix.rtt_seconds) * 1000, ms)
    assert matrix.names == (names if has_names else None)


@given(
    st.lists(st.tuples(hundredths, hundredths.map(float.__neg__), hundredths), min_size=1),
    dialects,
    savings,
    st.booleans(),
)
def test_table_reads_back(rows, dialect, saving, has_header):
    header = [["durée", "b", "c"]] * has_header
    dataset = read_dataset(saved(as_table([*header, *rows], dialect), saving))
    assert np.column_stack([dataset.features, dataset.labels]).tolist() == list(map(list, rows))


@given(st.lists(st.dictionaries(st.integers(1, 9), hundredths, min_size=1), min_size=1), savings)
def test_libsvm_reads_back(rows, saving):
    lines = (" ".join(["+1", *(f"{i}:{row[i]}" for i in sorted(row))]) for row in rows)
    found = read_dataset(saved("\n".join(lines), saving)).features
    assert [dict(zip(row.indices + 1, row.data, strict=True)) for row in found] == rows


@given(st.lists(hundredths, min_size=1), st.integers(0, 5), st.sampled_from(" \xa0"), savings)
def test_ping_reads_back(times, lost, space, saving):
    lines = [f"64 bytes from b: icmp_seq={n + 1} time={ms} ms" for n, ms in enumerate(times)]
    sent = len(times) + lost
    text = "\n".join(["PING b", *lines, f"{sent} packets transmitted, {len(times)} received"])
    (ping,) = read_pings(saved(text.replace(" ", space), saving))
    assert (ping.rtt_ms, ping.loss) == pytest.approx((np.mean(times), lost / sent))


@given(plans(), savings)
def test_plan_reads_back(plan, saving):
    Path("plan.json").unlink(missing_ok=True)
    write_plan(plan, "plan.json")
    found = open_plan(saved(Path("plan.json").read_text(), saving))
    inputs = np.ones((1, plan.network.sizes[0]))
    assert summarise(found).nodes == summarise(plan).nodes
    assert found.network(inputs).tolist() == plan.network(inputs).tolist()


@given(st.binary(max_size=30))
def test_packet_reads_back(data):
    packet = Packet.decode(data)
    assert packet.encode() == data if packet else len(data) < 8


@given(st.lists(st.text(), max_size=4), st.integers(0, 200))
def test_events_that_are_cut_anywhere_can_be_read_and_added_to(texts, size_bytes):
    (file := Path("events.jsonl")).write_bytes(b"")
    run = RunFolder(Path())
    for text in texts:
        run.add_event("notice", {"text": text})
    file.write_bytes(kept := file.read_bytes()[:size_bytes])
    run.rewind(0, is_trained=False)
    run.add_event("notice", {"text": "last"})
    assert [event["text"] for event in run.events()] == [*texts[: kept.count(b"\n")], "last"]


@pytest.mark.parametrize("kind", TEXTS)
@given(st.data())
def test_damaged_text_is_read_or_refused(kind, data):
    sample, read = TEXTS[kind]
    read_or_refused(read, saved(data.draw(spliced(sample))))


@pytest.mark.parametrize("flag", WORDS)
@given(st.data())
def test_mistyped_flag_is_read_or_refused(flag, data):
    sample, read = WORDS[flag]
    assert read(sample) is not None
    read_or_refused(read, data.draw(spliced(sample)))


@given(edited(tomllib.loads(FLEET)))
@example(tomllib.loads(FLEET.replace('"4ms"', "1e300")))
def test_edited_fleet_is_shown_and_planned_for_or_refused(fleet):
    file = saved(tomli_w.dumps(fleet), name="fleet.toml")
    if read_or_refused(umbel.describe_fleet, file):
        read_or_refused(lambda file: umbel.plan(fleet=file), file)


@given(
    st.dictionaries(
        st.sampled_from(list(ScenarioSettings.__annotations__)), odd_values, min_size=1, max_size=2
    ),
    st.sampled_from(["retransmit", "jensen", "blocks"]),
)
@example({"coherence": 1e300}, "blocks")
def test_any_scenario_gives_a_finite_time_or_is_refused(settings, channel):
    file = saved(tomli_w.dumps({"channel": channel, "max_devices": 3} | settings))
    if plan := read_or_refused(umbel.plan, file):
        assert 0 <= plan.best.seconds < np.inf


@given(edited(tomllib.loads((TESTS / "cluster/stored/format-1/app/pyproject.toml").read_text())))
def test_edited_pyproject_is_read_or_refused(document):
    read_or_refused(read_project, saved(tomli_w.dumps(document), name="pyproject.toml"))


@given(edited(json.loads((STORED / "plan-1.json").read_text())))
def test_edited_plan_is_costed_or_refused(document):
    read_or_refused(umbel.cost_split, saved(json.dumps(document)))


@given(edited(json.loads(MODEL.read_text())))
def test_edited_linear_model_is_applied_or_refused(document):
    rows = saved("heat,room\n1,lab\n", name="new.csv")
    read_or_refused(lambda file: umbel.predict(file, rows), saved(json.dumps(document)))


@given(spliced((STORED / "sklearn-classes.onnx").read_bytes()))
def test_damaged_onnx_is_read_or_refused(content):
    Path("model.onnx").write_bytes(content)
    read_or_refused(lambda file: load_network(file, 0), "model.onnx")


def with_one_file_damaged(folder, names, data):
    Path("copy").mkdir(exist_ok=True)
    for name in names:
        shutil.copyfile(folder / name, Path("copy") / name)
    name = data.draw(st.sampled_from(names))
    saved(data.draw(spliced((folder / name).read_text())), name=f"copy/{name}")
    return Path("copy")


@given(st.data())
def test_damaged_node_folder_is_read_or_refused(data):
    names = "node.toml", "roster.json", "ca.crt", "node.crt", "node.key"
    folder = with_one_file_damaged(TESTS / "cluster/stored/format-1/cluster/a", names, data)
    read_or_refused(NodeFolder, folder)


@given(st.data())
def test_damaged_run_folder_is_read_or_refused(data):
    def read(folder):
        run = RunFolder.open(folder)
        run.rewind(1, is_trained=True)
        return list(run.events()), list(read_profiles(run))

    names = "run.json", "events.jsonl", "profiles.jsonl"
    read_or_refused(
        read, with_one_file_damaged(TESTS / "simulation/stored/format-1/run", names, data)
    )
