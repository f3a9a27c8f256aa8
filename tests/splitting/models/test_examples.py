from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from tests.splitting.cases import random_plan
from umbel.errors import InputError
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.api import run_split
from umbel.splitting.search.api import plan_split


def test_training_needs_labels():
    with pytest.raises(InputError, match="no labels"):
        run_split(summarise(random_plan([2, 2], 1)), [[1, 2]], epochs=1)


def test_libsvm_from_zero_with_no_index_zero_is_not_read_one_input_off(digits):
    model, _, (inputs, labels) = digits
    plan = plan_split(model, nodes=2, layout="vertical")

    def accuracy(rows, *, is_from_zero, first_pair=""):
        dump_svmlight_file(rows, labels[:100], "d.svm", zero_based=is_from_zero)
        Path("d.svm").write_text(Path("d.svm").read_text().replace(" ", f" {first_pair} ", 1))
        return run_split(plan, "d.svm", radio="memory").accuracy

    rows = inputs[:100] * (np.arange(64) < 63)  # a last input of 0 makes both bases ambiguous
    right = model.score(rows, labels[:100])
    assert accuracy(rows, is_from_zero=False) == right
    assert accuracy(rows, is_from_zero=True, first_pair="0:0") == right
    with pytest.raises(InputError, match="far better if its indices count from 0"):
        accuracy(rows, is_from_zero=True)


@pytest.mark.parametrize(
    ("text", "accuracy"),
    [
        ("a,b,kind\n1,0,cat\n0,1,dog\n0,2,cat\n3,0,cat\n", 0.75),
        ("0 1:1\n1 1:-1\n", 1),
        ("a;b\r\n1,5;0\r\n0;1\r\n", None),
    ],
)
def test_examples_come_from_tables_with_or_without_labels_and_from_libsvm(text, accuracy):
    plan = random_plan([2, 2], 1, activations=["identity"])
    plan.network.layers[0].weights[:], plan.network.layers[0].bias[:] = [[1, 1e-9], [1e-9, 1]], 0
    Path("data.txt").write_text(text)
    assert run_split(summarise(plan), "data.txt", radio="memory").accuracy == accuracy
