from pathlib import Path

import pytest

import umbel


def test_third_label_is_shown_with_its_line_unless_one_is_picked():
    Path("d.csv").write_text("x,y\n1,fire\n2,calm\n3,Fire\n4,fire\n5,calm\n")
    with pytest.raises(umbel.InputError, match=r'3 different labels.*: "Fire" \(line 4\)'):
        umbel.train_cocoa("d.csv")
    assert umbel.train_cocoa("d.csv", positive="calm").positive == "calm"


def test_numeric_labels_sort_as_numbers():
    Path("d.csv").write_text("x,y\n1,10\n-1,9\n")
    training = umbel.train_cocoa("d.csv")
    assert (training.positive, training.weights[0] > 0) == ("10", True)
    with pytest.raises(umbel.InputError, match=r"--devices is 3, but d\.csv has only 2 examples"):
        umbel.train_cocoa("d.csv", 3)
