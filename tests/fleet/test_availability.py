"""Daily cycles and traces: how they are read, and who is online when."""

import math
import re
from datetime import UTC
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import umbel
from tests.test_parsers import read_or_refused, saved, savings, spliced
from umbel.cli.fleet.tables import print_fleet
from umbel.fleet import trace as trace_module
from umbel.fleet.file import read_fleet
from umbel.fleet.trace import read_trace

HOUR = 3600
TRACE = "device,start,end\na,0,5400\na,7200,9000\nb,1800,3600\n"
EXPECTED = {"a": [(0, 5400), (7200, 9000)], "b": [(1800, 3600)]}


def fleet(availability, *, count=2, top="", trace=TRACE):
    Path("online.csv").write_text(trace)
    device = f'name = "phone"\ncount = {count}\navailability = {{ {availability} }}'
    Path("fleet.toml").write_text(f"{top}\n[[device]]\n{device}")
    return read_fleet("fleet.toml")


def intervals(found, seconds=24 * HOUR):
    """Each node's online intervals, found by going from one change to the next."""
    result = []
    for node in range(found.size):
        moment, own = 0.0, []
        while moment < seconds:
            (is_online,), (until,) = found.timetable.presence(moment, np.array([node]))
            own += [(moment, until)] if is_online else []
            assert until > moment
            moment = until
        result.append(own)
    return result


def hours(*pairs):
    return [(start * HOUR, end * HOUR) for start, end in pairs]


@pytest.mark.parametrize(
    ("top", "availability", "expected"),
    [
        ("", 'daily = "22:00-07:00"', [(0, 7), (22, 31)]),
        ("", 'daily = ["9-12", "11:30 to 13:30", "20-24"]', [(9, 13.5), (20, 24)]),
        ("", 'daily = "00:00-24:00"', [(0, math.inf)]),
        ("", 'daily = "9-17", time_zone = "UTC+5:30"', [(3.5, 11.5)]),
        ("", 'daily = "9-17", time_zone = "America/New_York"', [(14, 22)]),
        ("start = 2025-07-01", 'daily = "9-17", time_zone = "America/New_York"', [(13, 21)]),
        (
            'start = "2025-07-01 16:00+02:00"',
            'daily = "9-17", time_zone = "+02:00"',
            [(0, 1), (17, 25)],
        ),
    ],
)
def test_daily_cycle_follows_the_local_time(top, availability, expected):
    assert intervals(fleet(availability, top=top)) == [hours(*expected)] * 2


def test_spread_shifts_each_device_by_the_fleets_seed_and_leaves_its_other_figures():
    def starts(top):
        found = fleet('daily = "12-13", spread = "30min"', count=2000, top=top)
        assert found.kinds[0].availability == pytest.approx(1 / 24)
        return found.timetable.presence(0).until_seconds / HOUR

    first = starts("")
    assert (first.mean(), first.std()) == pytest.approx((12, 0.5), abs=0.04)
    assert (first == starts("seed = 0")).all()
    assert (first != starts("seed = 1")).mean() > 0.99


@pytest.mark.parametrize(
    "text",
    [
        TRACE,
        "device,start,end\n,(min),(min)\nA,0,90\na,120,150\nb,30,60\n",
        "b 1800 3600\na 7200 9000\na 0 5400\n",
        "Log of May;;\n\nClient ID;Start (h);End (h)\na;0;1,5\na;2;2,5\nb;0,5;1\n;;\nTotal;2,5;5\n",
        ",onlineUntil,deviceName,onlineFrom\n0,90min,a,0\n1,2.5 h,a,2h\n2,1h,b,30 minutes\n",
        '# a comment\n"node","from","to"\n"a","0:00","1:30"\na,2:00,2:30:00\nb,12:30 AM,1:00 AM\n',
        "device,start,end\na,0,4000\na,3000,5400\na,10,20\na,7200,8000\na,8000,9000\nb,1800,3600\n",
        'device,start,end\na,0,"5,400.0"\na,"7,200","9,000"\ndevice,start,end\nb,1800,3600\n',
        "id,start_ms,end_ms\na,1700000000000,1700005400000\na,1700007200000,1700009000000\n"
        "b,1700001800000,1700003600000\n",
        "a,2025-03-31T08:00Z,2025-03-31T11:30+02:00\na,2025-03-31 10:00,2025-03-31 10:30:00\n"
        "b,2025-03-31 8:30,2025-03-31 09:00 UTC\n",
        "device;start;end\na;31.03.2025 23:00;01.04.2025 00:30\na;1.4.2025 1:00;1.4.2025 1:30\n"
        "b;31.03.2025 23:30;01.04.2025\n",
        "device,start,end\na,3/31/25 11:00 PM,4/1/25 12:30 AM\na,4/1/25 1:00 AM,4/1/25 1:30 AM\n"
        "b,3/31/25 11:30 PM,4/1/25 12:00 AM\n",
    ],
)
def test_trace_is_read_as_people_save_it(text):
    clean = fleet('trace = "online.csv"').description()["device"]
    found = fleet('trace = "online.csv"', trace=text)
    assert intervals(found) == list(EXPECTED.values())
    assert found.description()["device"] == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row with two times"),
        ("device,start,end\n", "no row with two times"),
        ("device,start,duration\na,0,5\n", "line 1 is neither an interval nor a header"),
        ("device,start date,start time,end\na,1,2,3\n", "several columns for the start"),
        ("start,end,note\n1,2,x\n", "names no column as the device"),
        (f"{TRACE}b,5000,\n", "line 5 has an empty cell"),
        (f"{TRACE}b,5000,5,6000,5\n", "line 5 has more values than columns"),
        (f"{TRACE}b,soon,6000\n", 'line 5: "soon" is not a time'),
        ("device,start,end\na,x,5\na,6,7\n", 'line 2: "x" is not a time'),
        (f"{TRACE}b,-5,6000\n", 'line 5: "-5" is not a time'),
        (f"{TRACE}b,22:00,7:00\n", 'line 5: "7:00" is before the interval\'s start'),
        (f"{TRACE}b,5,1e12\n", "over 3,000 days"),
        ("a;1,200;3,400\n", '"1,200" can be read in two ways'),
        ("a,1/2/2025 8:00,1/2/2025 9:00\n", "can be read in two ways; write dates as"),
        ("a,45719.33,45719.48\n", "could be a spreadsheet's number for a date"),
        ("device,start,end\na,3 May 8:00,3 May 9:00\n", '"3 May 8:00" is not a time'),
        ('"a\nb",1,2\n', "line 1 opens a quote"),
        ("a,0,0\n", "no device is ever online"),
        ("phone-0,0,5\nphone-2,0,5\n", 'has no device "phone-1"; give it a row'),
    ],
)
def test_wrong_trace_is_refused_with_its_cause(text, message):
    with pytest.raises(umbel.InputError, match=re.escape(message)) as error:
        fleet('trace = "online.csv"', trace=text)
    assert "online.csv" in str(error.value)


@pytest.mark.parametrize(
    ("availability", "message"),
    [
        ("", "needs either daily"),
        ('daily = "1-2", trace = "online.csv"', "needs either daily"),
        ('dayly = "1-2"', 'unknown key "dayly"'),
        ('daily = "8-8"', '"00:00-24:00" for all day'),
        ('daily = "8-25"', 'daily of the availability of device "phone" is "8-25"'),
        ('daily = "1-2", repeat = "7d"', "only for a trace"),
        ('daily = "1-2", time_zone = "oslo"', 'did you mean "Europe/Oslo"'),
        ('daily = "1-2", time_zone = "../x"', "no time zone"),
        ('trace = "absent.csv"', "cannot read absent.csv"),
        ('trace = "online.csv", repeat = "1h"', "lasts 2 h 30 min, so it cannot repeat after 1 h"),
        ('trace = "online.csv", time_zone = "UTC+1"', "has no dates"),
    ],
)
def test_wrong_availability_is_refused_with_its_cause(availability, message):
    with pytest.raises(umbel.InputError, match=re.escape(message)):
        fleet(availability)


def test_trace_with_too_many_lines_is_refused(monkeypatch):
    monkeypatch.setattr(trace_module, "MAX_LINES", 3)
    with pytest.raises(umbel.InputError, match="over 3 lines"):
        fleet('trace = "online.csv"')


def test_nodes_take_the_rows_of_their_names_or_else_all_rows_in_turn():
    numbered = "u10,2,3\nu9,1,2\n"
    assert intervals(fleet('trace = "online.csv"', trace=numbered).scaled_to(3)) == [
        [(1, 2)],
        [(2, 3)],
        [(1, 2)],
    ]
    named = fleet('trace = "online.csv"', trace="other,5,6\nphone-1,1,2\nphone-0,0,0\n")
    assert intervals(named) == [[], [(1, 2)]]
    with pytest.raises(umbel.InputError, match='no device "phone-2"'):
        named.scaled_to(3)


def test_dates_are_lined_up_with_daily_cycles_and_with_the_start():
    Path("a.csv").write_text("start,end\n2025-05-01 20:00,2025-05-01 21:00\n")
    devices = """device = [
        { name = "a", availability = { trace = "a.csv", time_zone = "Europe/Oslo" } },
        { name = "b", availability = { daily = "19-20" } },
    ]"""
    for top, expected in (
        ("", [(0, 1), (1, 2)]),
        ("start = 2025-05-01T12:00:00Z", [(6, 7), (7, 8)]),
    ):
        Path("fleet.toml").write_text(f"{top}\n{devices}")
        assert intervals(read_fleet("fleet.toml")) == [hours(pair) for pair in expected]


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 15), st.integers(1, 5)), min_size=1),
    st.booleans(),
    savings,
)
def test_any_intervals_read_back_with_or_without_repeating(rows, repeats, saving):
    saved("".join(f"é{d},{at},{at + length}\n" for d, at, length in rows), saving, "é.csv")
    devices = sorted({device for device, *_ in rows})
    found = fleet('trace = "é.csv"' + (", repeat = 20" if repeats else ""), count=len(devices))
    for device, own in zip(devices, intervals(found, 60), strict=True):
        busy = {t for d, at, length in rows if d == device for t in range(at, at + length)}
        expected = [(t % 20 if repeats else t) in busy for t in range(60)]
        assert [any(a <= t < b for a, b in own) for t in range(60)] == expected
        assert not {a for a, _ in own} & {b for _, b in own}


@given(st.sampled_from([TRACE, "a;1.2.2025 8:00;2025-02-03T09:00Z\n"]).flatmap(spliced))
def test_any_trace_is_read_or_refused(text):
    if trace := read_or_refused(lambda file: read_trace(file, None, UTC), saved(text)):
        assert 0 < trace.intervals.online_share <= 1


def test_show_gives_each_schedule_and_the_nodes_online_through_a_day(capsys):
    Path("online.csv").write_text("device,start,end,battery\na,0,2h,80\nb,1h,4h,70\n")
    Path("fleet.toml").write_text("""device = [
        { name = "night", count = 10, availability = { daily = "22-7", time_zone = "UTC+1" } },
        { name = "logged", count = 4, availability = { trace = "online.csv", repeat = "1d" } },
        { name = "random", count = 2, availability = "50%" },
    ]""")
    summary = umbel.describe_fleet("fleet.toml", at="1h")
    assert summary.online_by_hour[:7] == (15, 13, 13, 11, 11, 1, 1)
    assert summary.devices[0]["availability"] == 9 / 24
    assert "whatever it has under battery" in summary.remarks[0]
    print_fleet(summary)
    shown = " ".join(capsys.readouterr().out.split())
    assert "night daily 22:00-07:00 in UTC+01:00, where a run begins at 01:00" in shown
    assert "as in online.csv, which has 2 devices and repeats after 24 h" in shown
    assert "Nodes online 15 11 1" in shown
