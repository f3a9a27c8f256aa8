from pathlib import Path

import numpy as np
import pytest

from umbel import InputError
from umbel.datasets.reader import read_dataset

ROWS = 60
WORDS = "colour,size,ripe\n" + "red,small,yes\ndark green,small,no\nred,large,yes\nblue,large,no\n"


def read(text, **options):
    Path("d.csv").write_text(text, encoding="utf-8")
    return read_dataset("d.csv", **{"is_mixed": True} | options)


def with_column(cell_of, name="c", **options):
    rows = (f'"{cell_of(n)}",{n / 4},{n % 2}\n' for n in range(ROWS))
    return read(f"{name},x,y\n" + "".join(rows), label="y", **options)


@pytest.mark.parametrize(
    ("name", "cell_of", "reason"),
    [
        ("c", lambda n: f"PC {n}" if n % 4 == 0 else 7919 * n, "holds ids or free text"),
        ("c", lambda n: f"Seen {n} times, all well", "holds ids or free text"),
        ("c", lambda n: f"2024-03-{n // 20 + 1:02}", "holds dates"),
        ("c", lambda n: f"{n // 20 + 1} Mar 2024", "holds dates"),
        ("c", lambda n: "hall", "has only one value"),
        ("Order No.", lambda n: 7919 * n, "holds row ids"),
        ("user_id", lambda n: 7919 * n or "", "holds row ids"),
    ],
)
def test_useless_column_is_left_out_and_no_row_is_lost(name, cell_of, reason):
    dataset = with_column(cell_of, name)
    assert dataset.remarks == (f'd.csv: left out column "{name}": it {reason}',)
    assert (dataset.features.shape, dataset.categories) == ((ROWS, 1), None)


@pytest.mark.parametrize(
    "cells", [["a", "b", "?"], ["0", "1", "2", "3+"], ["1"] * 28 + ["2", "more"], ["ticked", ""]]
)
def test_repeated_texts_are_categories_even_among_numbers(cells):
    dataset = with_column(lambda n: cells[n % len(cells)])
    assert dataset.categories[: len(cells), 0].tolist() == cells


@pytest.mark.parametrize(
    ("gap", "every"), [("", 2), ("NA", 60), ("#DIV/0!", 60), ("ERR", 60), ("no signal", 2)]
)
def test_failed_readings_are_gaps(gap, every):
    dataset = with_column(lambda n: 3 * n if n % every else gap)
    assert np.flatnonzero(np.isnan(dataset.features[:, 0])).tolist() == [*range(0, ROWS, every)]
    assert len(dataset.remarks) == (gap not in ("", "NA"))


@pytest.mark.parametrize(
    ("cell_of", "message"),
    [
        (lambda n: "2I" if n == 5 else n, 'line 7 has "2I".*--skip-broken-rows$'),
        (lambda n: "oops" if n == 5 else n, 'line 7 has "oops".*--skip-broken-rows$'),
        (lambda n: "<5" if n % 4 == 0 else n, 'line 2 has "<5".*15 rows are like that.*--drop$'),
    ],
)
def test_unreadable_number_is_refused_with_advice_that_loses_little(cell_of, message):
    with pytest.raises(InputError, match=message):
        with_column(cell_of)


def test_without_encoding_a_column_of_codes_is_refused_with_the_advice_to_drop_it():
    with pytest.raises(InputError, match=r"15 rows are like that.*--drop$"):
        with_column(lambda n: f"PC {n}" if n % 4 == 0 else 7919 * n, is_mixed=False)


def test_labels_are_never_filled_in():
    with pytest.raises(InputError, match=r'line 3 has no value in column "y".*--label'):
        read("x,y\n1,a\n2,\n3,\n4,b\n")


@pytest.mark.parametrize(
    "text",
    [
        WORDS,
        WORDS.replace(",", ";"),
        WORDS.replace(",", "\t"),
        "Harvest, Oslo, autumn\nField 4,,\n\n" + WORDS,
        "Harvest,2024\n" + WORDS,
        WORDS.replace("red,large", "colour,size,ripe\nred,large"),
        WORDS.replace("\n", ",\n"),
        WORDS.partition("\n")[2],
    ],
)
def test_table_without_a_number_is_read(text):
    dataset = read(text)
    assert dataset.categories[:, 0].tolist() == ["red", "dark green", "red", "blue"]
    assert dataset.labels.tolist() == ["yes", "no", "yes", "no"]
    assert dataset.schema.categorical[1].title == ("size" if "size" in text else "2")


def test_row_of_words_with_the_wrong_number_of_cells_is_refused():
    with pytest.raises(InputError, match="line 6 has 2 values, and other rows 3"):
        read(WORDS + "red,yes\n")
