import json
from pathlib import Path

import numpy as np
import pytest

import umbel
from umbel import InputError

STORED = Path(__file__).parent / "stored/model-1.json"
TRAINING = "id,heat,room,alarm\n99,,hall,no\n" + "".join(
    f"{n},{20 + n % 7},{('hall', 'lab')[n % 2]},{'yes' if n % 7 + n % 2 > 4 else 'no'}\n"
    for n in range(40)
)


def saved(text, name="new.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def trained(text, **settings):
    return umbel.train_cocoa(saved(text, "old.csv"), out="model.json", holdout=False, **settings)


def test_stored_model_scores_rows_with_its_own_fill_and_categories():
    result = umbel.predict(STORED, saved("heat,room\n26,lab\n,hall\n21,cellar\n21,\n"))
    scores = np.array([26 + 1, 23 - 1, 21, 21 + 0.5]) - 24
    assert result.predictions == ("yes", "no", "no", "no")
    assert result.probabilities == pytest.approx(1 / (1 + np.exp(-abs(scores))))
    assert result.lines == (2, 3, 4, 5)
    assert result.remarks == (
        'filled 1 gap in column "heat" with the median, 23',
        'column "room" has values that training never saw, and that add nothing to the score: '
        '"cellar"',
    )


def test_saved_model_gives_the_trainings_own_accuracy():
    training = trained(TRAINING)
    predictions = umbel.predict("model.json", "old.csv").predictions
    truth = [line.split(",")[-1] for line in TRAINING.splitlines()[1:]]
    assert np.mean(np.array(predictions) == truth) == training.accuracy > 0.9
    assert json.loads(Path("model.json").read_text())["weights"] == [list(training.weights)]


@pytest.mark.parametrize(
    ("text", "header"),
    [
        ("id,heat,room,alarm\n7,25.5,lab,\n", None),
        ("Room;note;Heat\nlab;a b;25,5\n", None),
        ("Monday\n\nroom\theat\nlab\t25.5\n", None),
        ("7,25.5,lab,yes\n", False),
        ("7,25.5,lab\n", False),
    ],
)
def test_new_row_may_have_other_columns_and_another_dialect(text, header):
    result = umbel.predict(STORED, saved(text), header=header)
    assert result.probabilities == pytest.approx([1 / (1 + np.exp(-2.5))])


def test_new_rows_are_not_typed_by_their_own_values():
    trained("doors,y\n" + "2,a\n4,b\n5+,c\n" * 9)
    assert umbel.predict("model.json", saved("doors\n4\n2\n")).predictions == ("b", "a")


@pytest.mark.parametrize("text", ["1\n2.5\n", "1,0\n2.5,0\n"])
def test_regression_without_a_header_predicts_numbers(text):
    trained("".join(f"{n / 2},{3 * n + 0.5}\n" for n in range(30)), regularization=1e-8, gap=1e-9)
    result = umbel.predict("model.json", saved(text))
    assert (result.predictions, result.probabilities) == (pytest.approx([6.5, 15.5], 1e-4), None)


@pytest.mark.parametrize("first", [0, 1])
def test_libsvm_rows_keep_the_indices_of_training(first):
    trained("".join(f"{name} {first + n}:1\n" for n, name in enumerate("abc")) * 5)
    result = umbel.predict("model.json", saved(f"x {first + 2}:1\nx {first + 1}:1 9:5\n"))
    assert result.predictions == ("c", "b")
    assert result.remarks == ("left out 1 feature that training never saw",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("haet,room\n1,lab\n", 'lacks column "heat", which the model needs; did you mean "haet"'),
        ("heat,room\n1,lab\n2,lab\n2I,lab\n", 'line 4 has "2I", which is no number'),
        ("heat,room\n1,lab\n2,lab\n3,lab,x\n", "line 4 has 3 values"),
        ("heat,room,heat\n1,lab,2\n", '2 columns are named "heat"'),
        ("1 1:2\n", "trained on a table"),
    ],
)
def test_rows_that_do_not_fit_the_model_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        umbel.predict(STORED, saved(text))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "upgrade Umbel"),
        ({"weights": [[1.0]]}, "needs 4 weights in each row"),
        ({"classes": ["a", "b", "c"]}, "needs 3 of both"),
        ({"intercepts": [float("nan")]}, "finite"),
    ],
)
def test_damaged_model_is_refused(change, message):
    model = saved(json.dumps(json.loads(STORED.read_text()) | change), "model.json")
    with pytest.raises(InputError, match=message):
        umbel.predict(model, saved(TRAINING))


def test_model_is_never_written_over_a_file_or_before_it_has_converged():
    assert not trained(TRAINING, max_rounds=1).is_converged
    assert not Path("model.json").exists()
    saved("mine", "model.json")
    with pytest.raises(InputError, match="exists already"):
        trained(TRAINING)
    assert Path("model.json").read_text() == "mine"
