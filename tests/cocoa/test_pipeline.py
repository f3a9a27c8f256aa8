import string
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_digits, load_iris, load_wine
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import StandardScaler

import umbel
from tests.cocoa import tables
from tests.cocoa.tables import save, usual_pipeline

TABLES = {
    "passengers": tables.passengers(),
    "rare faults": tables.rare_faults(),
    "survey": tables.survey(),
    **{load.__name__: tables.of_scikit_learn(load) for load in (load_digits, load_iris, load_wine)},
}


@pytest.mark.parametrize("columns", TABLES.values(), ids=TABLES)
def test_saved_model_is_within_a_point_of_scikit_learns_on_new_rows(columns):
    reference, x, y = usual_pipeline(columns)
    old, new = slice(len(y) // 3, None), slice(len(y) // 3)
    training = umbel.train_cocoa(save("old.csv", columns, old), 3, out="model.json", holdout=False)
    predictions = umbel.predict("model.json", save("new.csv", columns, new)).predictions
    accuracy = np.mean(np.array(predictions) == y[new].astype(str))
    assert accuracy >= reference.fit(x[old], y[old]).score(x[new], y[new]) - 0.01
    assert training.accuracy >= reference.score(x[old], y[old]) - 0.01
    assert training.held_out is None


def test_held_out_accuracy_is_shown_beside_that_of_the_commonest_class():
    reference, x, y = usual_pipeline(TABLES["rare faults"])
    held_out = umbel.train_cocoa(save("d.csv", TABLES["rare faults"])).held_out
    assert held_out.accuracy == pytest.approx(cross_val_score(reference, x, y).mean(), abs=0.01)
    assert held_out.baseline_accuracy == pytest.approx(np.mean(y == 0))
    assert held_out.accuracy > held_out.baseline_accuracy
    assert held_out.rows == len(y)


@pytest.mark.parametrize("loss", ["logistic", "ridge"])
def test_held_out_rows_reveal_a_model_that_has_only_learned_noise(loss):
    rng = np.random.default_rng(0)
    columns = {f"x{n}": rng.normal(size=100) for n in range(90)} | {"y": np.arange(100) % 2}
    training = umbel.train_cocoa(save("d.csv", columns), loss=loss)
    held_out = training.held_out
    if loss == "ridge":
        assert held_out.rmse > held_out.baseline_rmse == pytest.approx(0.5, abs=0.02)
    else:
        assert (training.accuracy, held_out.accuracy < 0.65) == (1, True)


def test_every_column_that_is_encoded_filled_or_left_out_is_reported():
    columns = TABLES["passengers"]
    training = umbel.train_cocoa(save("d.csv", columns), label="survived", holdout=False)
    gaps, median = np.isnan(columns["age"]).sum(), np.nanmedian(columns["age"])
    assert training.remarks[:-1] == (
        'd.csv: left out column "PassengerId": it holds row ids',
        'd.csv: left out column "name": it holds ids or free text',
        'd.csv: left out column "ticket": it holds ids or free text',
        'd.csv: encoded column "sex" as 2 categories',
        'd.csv: encoded column "port" as 4 categories, of which one is for its gaps',
        f'd.csv: filled {gaps} gaps in column "age" with the median, {median:g}',
    )
    assert training.features[:5] == ("age", "fare", "sex=female", "sex=male", "port=(no value)")
    assert training.examples == 900


def test_spellings_of_a_category_are_one_feature_unless_they_are_codes():
    spellings = np.array(["Café", "Café", "CAFÉ", "Cafe\N{COMBINING ACUTE ACCENT}.", "bar", "NA"])
    columns = {"place": np.tile(spellings, 26), "code": np.repeat([*string.ascii_letters], 3)}
    training = umbel.train_cocoa(save("d.csv", columns | {"y": np.arange(156) % 6 < 4}))
    assert training.features[:4] == ("place=(no value)", "place=Café", "place=bar", "code=A")
    assert (len(training.features), training.held_out.accuracy) == (3 + 52, 1)


def test_columns_without_a_header_keep_their_numbers():
    x = np.random.default_rng(0).normal(size=(40, 2)).round(2)
    Path("d.csv").write_text("\n".join(f"{a},{'uv'[a > 1]},{b},{5 * b}" for a, b in x.tolist()))
    training = umbel.train_cocoa("d.csv")
    weights = dict(zip(training.features, training.weights, strict=True))
    assert weights == pytest.approx({"1": 0, "3": 5, "2=u": 0, "2=v": 0}, abs=0.2)


def test_no_intercept_and_no_scale_give_the_plain_objective():
    rng = np.random.default_rng(0)
    x, y = rng.normal(3, [1, 9], (50, 2)), rng.normal(size=50)
    file = save("d.csv", {"a": x[:, 0], "b": x[:, 1], "y": y})
    training = umbel.train_cocoa(file, intercept=False, scale=False, gap=1e-12)
    reference = Ridge(0.01 * 50, fit_intercept=False).fit(x, y)
    assert (training.weights, training.intercept) == (pytest.approx(reference.coef_, abs=1e-5), 0)


def test_raw_readings_in_libsvm_are_standardised_as_in_a_table():
    *x, y = TABLES["rare faults"].values()
    dump_svmlight_file(x := np.column_stack(x), y, "d.svm")
    reference = LogisticRegression().fit(x := StandardScaler().fit_transform(x), y)
    training = umbel.train_cocoa("d.svm", holdout=False)
    assert training.accuracy >= reference.score(x, y) - 0.01
    assert (training.first_index, training.features) == (0, None)


def test_rare_words_are_not_magnified_unless_that_is_asked_for():
    Path("d.svm").write_text("1 1:1 4:1\n" + "1 1:1\n-1 2:1\n-1 3:1\n" * 30)
    plain = umbel.train_cocoa("d.svm", scale=False, regularization=1 / 91)
    assert umbel.train_cocoa("d.svm").weights == plain.weights
    assert umbel.train_cocoa("d.svm", scale=True).weights[3] > 2 * plain.weights[3]
