from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from umbel import InputError
from umbel.datasets.reader import read_dataset

CLEAN = "heat,smoke,alarm\n21.5,1013.25,no\n35,-2,yes\n19.25,0,no\n41,7.5,yes\n22,3,no\n"
VALUES = [[21.5, 1013.25], [35, -2], [19.25, 0], [41, 7.5], [22, 3]]
LINES = CLEAN.splitlines()


def read(text, *arguments, encoding="utf-8", **options):
    Path("d.csv").write_bytes(text.encode(encoding))
    return read_dataset(Path("d.csv"), *arguments, **options)


def with_column(name, cells):
    return "\n".join(f"{cell},{line}" for cell, line in zip([name, *cells], LINES, strict=True))


SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace(",", ";").replace(".", ",").replace("1013", "1.013"),
    "quoted decimal commas": "\n".join(
        ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(",")) for line in LINES
    ),
    "typeset minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", "   "),
    "titles": "sep=,\nSensors of 2024\nRoom 4,,\n\n" + CLEAN,
    "units": CLEAN.replace("alarm\n", "alarm\n(C),(ppm),\n"),
    "blank rows": CLEAN.replace("no\n", "no\n\n,,\n"),
    "second part": CLEAN.replace("41,", f"\nUpstairs\n{LINES[0]}\n41,"),
    "padding": CLEAN.replace(",", " , ").replace("\n", "  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "total": CLEAN + "Total,1021.75,\n",
    "unnamed total": with_column("room", "abcde") + "\n,138.75,1021.75,",
    "title with commas": "Survey, Oslo, winter\n" + CLEAN,
    "ids with a hash": with_column("order", [f"#{n}" for n in range(5)]),
    "average as a class": with_column("kind", ["low", "average", "high", "low", "average"]),
    "bars in text": with_column("tags", ["a|b;c"] * 5),
    "pandas' index": with_column("", range(5)),
    "R's row names": with_column("", "abcde")[1:],
    "ids": with_column("sensor_id", [7, 3, 9, 11, 4]),
    "dates": with_column("day", [f"0{day}.01.2024" for day in range(1, 6)]),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_table_as_people_save_it_gives_the_clean_result(text):
    dataset = read(text)
    assert dataset.features.tolist() == VALUES
    assert dataset.labels.tolist() == ["no", "yes", "no", "yes", "no"]
    assert dataset.feature_names == ("heat", "smoke")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_windows_encodings_are_read(encoding):
    assert (
        read(CLEAN.replace("heat", "température"), encoding=encoding).feature_names[0]
        == "température"
    )


def test_first_row_without_a_header_is_an_example():
    dataset = read("\n".join(LINES[1:]), "3")
    assert (dataset.features.tolist(), dataset.feature_names) == (VALUES, None)


def test_numbered_header_is_no_example():
    assert read("0,1,label\n1.5,2,1\n3,4,0\n").features.tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize("top", ["2019,2020,2021", "400,410,420", "0,1,2"])
def test_first_row_that_could_be_a_header_is_never_guessed(top):
    text = f"{top}\n5,3,1\n2,7,0\n"
    with pytest.raises(InputError, match="line 1 could be a header or an example"):
        read(text)
    assert [len(read(text, header=given).labels) for given in (True, False)] == [2, 3]


def test_header_of_numbers_is_known_by_its_label():
    assert read("400,410,420,class\n5,3,1,a\n2,7,0,b\n", "class").feature_names[0] == "400"


def test_all_that_is_left_out_is_reported():
    text = "Title\n" + with_column("id,room", [f"{n},hall" for n in range(5)])
    assert read(text, "ALARM", drop=["smoke"]).remarks == (
        "d.csv: skipped text that is no example, on line 1",
        'd.csv: left out column "id": it holds row ids',
        'd.csv: left out column "room": it holds text',
    )


BROKEN = [
    (CLEAN.replace("35,-2", "35 -2"), "line 3 has 2 values, and other rows 3"),
    (CLEAN.replace("35,", "35,5,"), "line 3 has 4 values"),
    (CLEAN.replace("35,", ","), 'line 3 has no value in column "heat"'),
    (CLEAN.replace("-2,yes", "-2,"), 'line 3 has no value in column "alarm"'),
    (CLEAN.replace("21.5", "2I.5"), 'line 2 has "2I.5", which is no number, in column "heat"'),
    (CLEAN.replace("-2", "1e999"), 'line 3 has "1e999"'),
    ("\n".join(LINES[1:]).replace("1013", "1O13"), 'line 1 has "1O13.25"'),
    ("\n".join(LINES[1:]).replace("21.5,1013.25", "?,?"), "line 1 has no value"),
    ("Heart\n1 1:2\n-1 1:3\n1 1:1\n1 1:5\n", 'line 1 begins with "Heart"'),
    ("1 1:2\n-1 1:3 2:1\n1 2:4 1:1\n1 1:1\n1 1:5\n", "line 3 is not a LIBSVM example: .* sorted"),
    ("1 1:2\n-1 1:3 2\n1 2:4\n1 1:1\n1 1:5\n", 'line 2 .* "2" is not index:value'),
    ("1 1:2\n-1 1:nan\n1 2:4\n1 1:1\n1 1:5\n", "line 2 .* not finite"),
]


@pytest.mark.parametrize(("text", "cause"), BROKEN)
def test_broken_row_gets_its_line_and_can_be_skipped(text, cause):
    with pytest.raises(InputError, match=f"d.csv: {cause}.*--skip-broken-rows"):
        read(text)
    dataset = read(text, skip_broken_rows=True)
    assert len(dataset.labels) == 4
    assert "skipped 1 broken row" in dataset.remarks[-1]


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        ("", None, "holds no table of numbers"),
        (CLEAN, "alarn", 'no column "alarn" for --label; did you mean "alarm"'),
        (CLEAN.replace("heat", "alarm"), "alarm", '2 columns are named "alarm"'),
        (CLEAN.replace("-2,yes", '-2,"yes'), None, "line 3 opens a quote"),
        ("a,b,y\n1,5,2,5,0\n3,5,4,5,1\n", None, "line 1 names 3 columns, but the rows have 5"),
        (CLEAN.replace("35", '"35').replace("41", '"41'), None, "line 3 opens a quote"),
        ("a,b\n1.5,2.5,0\n2.7,3.5,1\n", None, "its first is no row id"),
        ("a\ty\n1.234\t1\n6,5\t0\n3.456\t1\n", None, 'line 2 has "1.234".*--decimal'),
        ("lat;heat;y\n48.137;5,5;1\n52.520;6,5;0\n", None, 'line 2 has "48.137"'),
        ("1 1:2\n", "y", "LIBSVM's format, where --label"),
    ],
)
def test_unusable_file_is_refused_with_the_cause(text, label, message):
    with pytest.raises(InputError, match=message):
        read(text, label)


def test_ambiguous_decimal_mark_is_never_guessed():
    text = "a;y\n12;0\n1,234;1\n"
    with pytest.raises(InputError, match=r'line 3 has "1,234".*--decimal'):
        read(text)
    assert read(text, decimal=".").features[1, 0] == 1234
    assert read(text, decimal=",").features[1, 0] == 1.234


def test_libsvm_takes_comments_text_labels_and_empty_examples():
    dataset = read("\ufeff# mail\r\nspam 1:0.5 3:2 \r\n\r\nham qid:4 2:1 # odd\r\nham\r\n")
    assert dataset.features.toarray().tolist() == [[0.5, 0, 2], [0, 1, 0], [0, 0, 0]]
    assert (dataset.labels.tolist(), dataset.lines.tolist()) == (["spam", "ham", "ham"], [2, 4, 5])


@given(
    st.integers(0, 10**6),
    st.sampled_from([",.", ";.", ";,", "\t,", "\t.", " .", " ,", "|."]),
    st.booleans(),
)
def test_any_numbers_come_back_as_they_were_written(tmp_path_factory, seed, marks, has_header):
    rng = np.random.default_rng(seed)
    table = rng.normal(size=rng.integers(2, 7, 2)) * 10.0 ** rng.integers(-9, 9)
    rows = [[f"c{n}" for n in range(table.shape[1])]] * has_header
    rows += [[repr(value).replace(".", marks[1]) for value in row] for row in table.tolist()]
    file = tmp_path_factory.mktemp("table") / "t.txt"
    file.write_text("\n".join(marks[0].join(row) for row in rows))
    dataset = read_dataset(file)
    assert np.array_equal(np.column_stack([dataset.features, dataset.labels]), table)
