import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from umbel import InputError
from umbel.fleet.matrix import read_matrix

N = math.nan
EXPECTED = [[N, 10.5, 200], [12, N, N], [210, 35, N]]
NAMES = ("Zürich", "b", "c")

NAMED = {
    "csv": "from,Zürich,b,c\nZürich,0,10.5,200\nb,12,0,\nc,210,35,0\n",
    "blank corner": ",Zürich,b,c\nZürich,,10.5,200\nb,12,,N/A\nc,210,35,\n",
    "header alone": "Zürich,b,c\n0,10.5,200\n12,0,-\n210,35,0",
    "labels alone": "Zürich 0 10.5 200\nb 12 0 0\nc 210 35 0",
    "semicolons": "sep=;\r\n;Zürich;b;c\r\nZürich;0;10,5;200\r\nb;12;0;\r\nc;210;35;0\r\n",
    "titles": "Our lab,,,\n,,,\n,Zürich,b,c\nZürich,0,10.5,200\n\nb,12,0,\nc,210,35,0\nBy ping\n",
    "aligned": "       Zürich  b    c\nZürich  -  10.5  200\nb    12   -  nan\nc   210   35    -\n",
    "columns in another order": ",c,Zürich,b\nZürich,200,0,10.5\nb,,12,0\nc,0,210,35\n",
    "units in cells": ",Zürich,b,c\nZürich,0,10.5 ms,0.2s\nb,12ms,0,?\nc,210,35,0\n",
    "quoted": '"","Zürich","b","c"\n"Zürich","0","10,5","200"\n"b","12","0",""\n"c","210","35","0"',
    "other case": ",C,ZÜRICH,B\nZürich,200,0,10.5\nb,,12,0\nc,0,210,35\n",
    "sums": ",Zürich,b,c,Mean\n,ms,ms,ms,ms\nZürich,0,10.5,200,9\n"
    "b,12,0,,9\nc,210,35,0,9\nTotal,1,2,3,4",
    "empty first column": ",,Zürich,b,c\n,Zürich,0,10.5,200\n,b,12,0,\n,c,210,35,0\n",
}
BARE = {
    "tabs": "0\t10.5\t200\n12\t0\t\n210\t35\t0\n",
    "tabs that align": "0\t\t10.5\t200\n12\t\t0\t-\n210\t\t35\t0\n",
    "spaces": "# round trips\n0 10.5 200 \n12 0 -1\n210 35 0.08\n",
    "decimal commas": "0 10,5 200\n12 0 0\n210 35 0\n",
    "trailing commas": "0,10.5,200,\n12,0,,\n210,35,0,\n",
    "numpy": "0.0e+00 1.05e+01 2.0e+02\n1.2e+01 0.0e+00 nan\n2.1e+02 3.5e+01 0.0e+00\n",
}


def read(text, unit="ms", name="table.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return read_matrix(Path(name), unit)


@pytest.mark.parametrize("form", NAMED | BARE)
def test_table_reads_the_same_however_it_was_saved(form):
    matrix = read((NAMED | BARE)[form])
    np.testing.assert_allclose(matrix.rtt_seconds * 1000, EXPECTED)
    assert matrix.names == (NAMES if form in NAMED else None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_names_survive_the_encodings_of_windows(encoding):
    assert read(NAMED["csv"], encoding=encoding).names == NAMES


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (",0,1,2\n0,0,10.5,200\n1,12,0,\n2,210,35,0\n", ("0", "1", "2")),
        ("0,1,2\n0,10.5,200\n12,0,\n210,35,0\n", ("0", "1", "2")),
        (",7,9,4\n7,0,10.5,200\n9,12,0,\n4,210,35,0\n", ("7", "9", "4")),
        ("id,7,9,4\n7,0,10.5,200\n9,12,0,\n4,210,35,0\n", ("7", "9", "4")),
    ],
)
def test_numbers_that_label_nodes_are_not_taken_for_latencies(text, names):
    matrix = read(text)
    np.testing.assert_allclose(matrix.rtt_seconds * 1000, EXPECTED)
    assert matrix.names == names


def test_lower_triangle_leaves_the_rest_unmeasured():
    np.testing.assert_allclose(
        read("0\n12 0\n210 35 0").rtt_seconds * 1000, [[N, N, N], [12, N, N], [210, 35, N]]
    )


@pytest.mark.parametrize(
    ("text", "name", "seconds", "is_guess"),
    [
        ("0 0.2\n0.2 0", "a.txt", 0.2, True),
        ("0 20\n20 0", "a.txt", 0.02, True),
        ("0 0.2\n0.2 0", "lan_ms.txt", 0.0002, False),
        ("Latency (ms)\n0,0.2\n0.2,0", "a.txt", 0.0002, False),
        ("# RTT in seconds\n0 2\n2 0", "a.txt", 2, False),
        ("0 0.2\n0.2 0", "items.txt", 0.2, True),
    ],
)
def test_unit_is_taken_from_the_file_and_a_guess_is_said(text, name, seconds, is_guess):
    matrix = read(text, unit=None, name=name)
    assert matrix.rtt_seconds[0, 1] == pytest.approx(seconds)
    assert bool(matrix.remarks) == is_guess


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no table"),
        ("just words\nand more words", "no table"),
        ("0,10,20\n10,0\n20,30,0", "line 2 has 2 values, but there are 3 rows"),
        ("0,10,20\n10,0,30", "line 1 has 3 values, but there are 2 rows"),
        ("0,10,20\n10,0,slow\n20,30,0", 'line 2: "slow" is not a latency'),
        ("0,fast,20\n10,0,30\n20,30,0", 'line 1: "fast" is not a latency'),
        ("0,10\n-5,0", 'line 2: "-5" is not a latency'),
        ("0,1e999\n5,0", '"1e999" is not a latency'),
        ("12\n210 35\n40 50 60", "as far from themselves as from each other"),
        ("from,to,ms\na,b,5\na,c,6\nb,c,7", "a list of pairs"),
        ("0,0\n0,0", "no measurement"),
        ("0;1,200\n900;0", 'line 1: the comma in "1,200" could mark thousands'),
        (",a,b\na,0,5\na,5,0", 'line 3: two nodes are named "a"'),
        (",a,b\na,0,5\nz,5,0", 'line 3: "z" has a row, but no column'),
        ("PK\x03\x04\0\0\0\x08", "not text"),
    ],
)
def test_broken_table_is_refused_with_its_line(text, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read(text)


@given(st.text('0123456789.,;- \t\nabms#"', max_size=60))
def test_any_text_gives_a_square_table_or_a_clear_error(tmp_path_factory, text):
    try:
        seconds = read(text, name=tmp_path_factory.getbasetemp() / "any.csv").rtt_seconds
    except InputError:
        return
    assert len(seconds) == len(seconds[0])
    assert not (seconds <= 0).any()
