import re
from pathlib import Path

import numpy as np
import pytest

import umbel
from umbel.fleet.file import preset_names, read_fleet

THREE = 'device = [{name = "a"}, {name = "b"}, {name = "c"}]\n'


def read(text):
    Path("fleet.toml").write_text(text)
    return read_fleet(Path("fleet.toml"))


def summary(text, **options):
    read(text)
    return umbel.describe_fleet("fleet.toml", **options)


def test_figures_are_read_in_the_units_that_people_type():
    devices = read("""
        [[device]]
        name = "pi"
        compute = "2ms"
        ram = "512 MiB"
        uplink = "1 MB/s"
        downlink = "20Mbit/s"
        dropout = "5%"
    """).devices
    figures = devices.example_seconds, devices.uplink_bps, devices.downlink_bps, devices.dropout
    assert np.concatenate(figures).tolist() == [0.002, 8e6, 20e6, 0.05]


def test_counted_kinds_scale_to_the_clients_and_single_devices_stay():
    fleet = read(
        'device = [{name = "hub"}, {name = "old", count = 10}, {name = "new", count = 30}]'
    )
    assert fleet.scaled_to(6).names == ("hub", "old-0", "new-0", "new-1", "new-2", "new-3")
    assert [kind.count for kind in fleet.scaled_to(4001).kinds] == [1, 1000, 3000]


def test_spread_is_lognormal_around_the_given_figure_and_the_same_each_time():
    text = 'device = [{name = "phone", count = 5000, compute = "1s", compute_spread = 0.5}]'
    logs = np.log(read(text).devices.example_seconds)
    assert (logs.mean(), logs.std()) == pytest.approx((0, 0.5), abs=0.03)
    assert np.array_equal(logs, np.log(read(text).devices.example_seconds))
    assert not np.array_equal(logs, np.log(read(f"seed = 1\n{text}").devices.example_seconds))


def test_table_is_matched_to_the_devices_by_name():
    Path("rtt.csv").write_text(",c,a,b\nc,0,31,32\na,13,0,12\nb,23,21,0\n")
    found = summary(f'{THREE}[[latency]]\nfile = "rtt.csv"\nunit = "ms"')
    assert found.latency_ms == ((0, 12, 13), (21, 0, 23), (31, 32, 0))


def test_smaller_run_takes_the_first_nodes_and_a_larger_one_is_refused():
    Path("rtt.csv").write_text("a,b,c\n0,12,13\n21,0,23\n31,32,0\n")
    fleet = read_fleet(Path("rtt.csv"))
    assert fleet.scaled_to(2).names == ("a", "b")
    assert fleet.scaled_to(2).links_to(0, 0).rtt_seconds.tolist() == [0, 0.021]
    with pytest.raises(umbel.InputError, match=r"--clients is 4, but .* has only 3 nodes"):
        fleet.scaled_to(4)


def test_latencies_change_at_their_moments():
    text = f"""{THREE}
        [[latency]]
        ms = [[0, 10, 10], [10, 0, 10], [10, 10, 0]]
        [[link]]
        at = "1min"
        from = "a"
        to = "b"
        latency = "0.5s"
        [[latency]]
        at = "2min"
        ms = [[0, 20, 20], [20, 0, 20], [20, 20, 0]]
    """
    assert [summary(text, at=at).latency_ms[1][0] for at in (59, 60, "2min")] == [10, 500, 20]


def test_devices_own_link_adds_to_each_of_its_round_trips():
    text = """device = [
        {name = "a", latency = {"0s" = "10ms", "1h" = "90ms"}}, {name = "b", latency = "5ms"}
    ]"""
    assert summary(text).latency_ms == ((0, 15), (15, 0))
    assert summary(text, at="1h").latency_ms == ((0, 95), (95, 0))
    assert summary(text).first_aggregator is None


def test_gap_takes_its_reverse_or_else_the_worst_and_never_looks_fast():
    fleet = read("""[[latency]]
        ms = [[0, 40, "-", 300], [0, 0, 20, 20], [0, 20, 0, 20], [300, 20, 20, 0]]""")
    assert fleet.links_to(0, 0).rtt_seconds.tolist() == [0, 0.04, 0.3, 0.3]


def test_one_lucky_measurement_does_not_make_the_best_aggregator():
    found = summary("""[[latency]]
        ms = [[0, 1, 0, 0], [1, 0, 90, 90], [0, 90, 0, 95], [0, 90, 95, 0]]""")
    assert found.best_aggregator == "node-1"


def test_dead_node_is_no_aggregator_and_raises_nobodys_mean():
    found = summary(f"""{THREE}
        link = [{{from = "a", to = "b", latency = "8ms"}}, {{from = "a", to = "c", loss = 1}}]""")
    assert found.mean_latency_ms == (8, 8, None)
    assert found.latency_ms[0] == (0, 8, None)
    assert read_fleet(Path("fleet.toml")).links_to(1, 0).loss.tolist() == [0, 0, 1]


@pytest.mark.parametrize("name", preset_names())
def test_preset_reads_and_says_which_figures_are_assumed(name):
    assert read_fleet(Path(name)).size > 1
    assert "# Assumed" in umbel.fleet_presets()[name]


def test_examples_in_the_manual_are_valid():
    manual = (Path(__file__).parents[2] / "docs" / "fleet.md").read_text()
    Path("rush-hour.csv").write_text("0 90 80\n90 0 70\n80 70 0\n")
    examples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    Path("online.csv").write_text("anna,0,60")
    assert [read(example).size for example in examples] == [100, 1200, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "describe at least one device"),
        ("format = 2", "format 2.*upgrade"),
        ("[[device]\n", "not valid TOML"),
        ('[[devices]]\nname = "a"', 'unknown key "devices"; did you mean "device"'),
        ('device = "pi"', r"must be a section, as in \[\[device\]\]"),
        ("[[device]]\ncount = 3", 'device 1 needs the key "name"'),
        ('[[device]]\nname = "a"\nuplnk = 5', 'device "a" has .*did you mean "uplink"'),
        ('[[device]]\nname = "a"\nuplink = "fast"', 'uplink of device "a" is "fast"; .*Mbit/s'),
        ('[[device]]\nname = "a"\ndropout = 5', 'dropout of device "a" is "5"; .*5%'),
        ('[[device]]\nname = "a"\ncount = 0', "whole number from 1"),
        ('[[device]]\nname = "a"\nspeed = nan', "above zero"),
        ('[[device]]\nname = "a"\nlatency = -3', "give a time"),
        ('[[device]]\nname = "a"\nlatency = {"5s" = "1ms"}', 'does not begin at "0s"'),
        ('[[device]]\nname = "a"\nspeed = 1\ncompute = 1', "both compute and speed"),
        ('device = [{name = "a"}, {name = "a"}]', '2 devices are named "a"'),
        (f'aggregator = "a"\n{THREE}', r"no \[\[latency\]\]"),
        (f"{THREE}[[latency]]\nms = [[0, 1], [1, 0]]", "3 devices, but .* only 2 nodes"),
        ("[[latency]]\nms = [[0, 1], [1]]", "row 2 .* must have 2 values"),
        ("[[latency]]\nms = [[0, 0], [0, 0]]", "no measurement"),
        ('[[latency]]\nfile = "gone.csv"', "cannot read gone.csv"),
        ("[[latency]]\nat = 5\nms = [[0, 1], [1, 0]]", "begin later"),
        (f'{THREE}link = [{{from = "a", to = "d", latency = 1}}]', 'no node "d"'),
        (f'{THREE}link = [{{from = "a", to = "b"}}]', "has no latency"),
    ],
)
def test_wrong_fleet_is_refused_by_name(text, message):
    with pytest.raises(umbel.InputError, match=f"^fleet.toml.*{message}"):
        read(text)


def test_misspelt_preset_gets_the_nearest():
    with pytest.raises(umbel.InputError, match='did you mean "phones"'):
        read_fleet(Path("phone"))


def test_nodes_of_a_table_keep_their_devices_when_the_run_takes_fewer():
    fleet = read("""
        device = [{name = "pi", count = 2, compute = 1}, {name = "hub", compute = 9}]
        latency = [{ms = [[0, 1, 1, 1], [1, 0, 1, 1], [1, 1, 0, 1], [1, 1, 1, 0]]}]
    """)
    assert fleet.scaled_to(2).names == ("pi-0", "pi-1")
    assert fleet.scaled_to(2).devices.example_seconds.tolist() == [1, 1]
    with pytest.raises(umbel.InputError, match="has only 3 devices"):
        fleet.scaled_to(4)
