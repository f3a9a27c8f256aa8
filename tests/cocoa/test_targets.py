from pathlib import Path

import pytest

import umbel


def with_labels(labels):
    Path("d.csv").write_text("x,y\n" + "".join(f"{n % 7}.5,{y}\n" for n, y in enumerate(labels)))
    return "d.csv"


def test_label_in_another_case_is_shown_with_its_line_unless_one_is_picked():
    file = with_labels(["fire", "calm", "Fire", "fire", "calm"])
    with pytest.raises(umbel.InputError, match=r'spelled nearly alike: "Fire" \(line 4\)'):
        umbel.train_cocoa(file)
    assert umbel.train_cocoa(file, positive="calm").classes == ("not calm", "calm")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([0, 1, 2] * 3, 3),
        ([*range(1, 27)] * 3, 26),
        ([*"aAbBcCdDeE"] * 2, 10),
        ([0.5, 1, 2] * 9, 0),
        ([3, 1, 4, 15, 9, 2, 6], 0),
        ([*range(18, 66)] * 3, 0),
        ([0] * 90 + [3, 14, 15, 92], 0),
    ],
    ids=["numbers", "many", "letters", "fractions", "distinct", "ages", "mostly zero"],
)
def test_labels_are_classes_or_quantities(labels, classes):
    training = umbel.train_cocoa(with_labels(labels), holdout=False)
    assert (len(training.classes), training.loss) == (classes, "logistic" if classes else "ridge")


def test_class_numbers_can_be_taken_as_quantities():
    assert "give --loss ridge" in umbel.train_cocoa(with_labels([0, 1, 2] * 3)).remarks[-1]
    assert umbel.train_cocoa("d.csv", loss="ridge").classes == ()


def test_class_of_one_row_is_pointed_out():
    training = umbel.train_cocoa(with_labels(["fire", "calm"] * 6 + ["frie"]))
    assert 'only one row has the label "frie" (line 14)' in training.remarks[-1]


@pytest.mark.parametrize(
    ("labels", "loss", "message"),
    [
        ("abcdefg", None, "7 different labels, most of them only once.*--label"),
        ([f"c{n}" for n in range(1001)] * 2, None, "over 1,000"),
        ("abcabc", "hinge", "--loss hinge needs two classes.*give --loss logistic"),
    ],
    ids=["ids", "too many", "hinge"],
)
def test_labels_that_cannot_be_classes_are_refused(labels, loss, message):
    with pytest.raises(umbel.InputError, match=message):
        umbel.train_cocoa(with_labels(labels), loss=loss)


def test_numeric_labels_sort_as_numbers():
    Path("d.csv").write_text("x,y\n1,10\n-1,9\n")
    training = umbel.train_cocoa("d.csv")
    assert (training.positive, training.weights[0] > 0) == ("10", True)
    with pytest.raises(umbel.InputError, match=r"--devices is 3, but d\.csv has only 2 examples"):
        umbel.train_cocoa("d.csv", 3)
