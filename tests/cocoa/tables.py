"""Tables as people have them, and scikit-learn's usual pipeline to compare with."""

import csv
from pathlib import Path

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def save(name, columns, rows=slice(None)):
    """Write a dict of columns as CSV, with NaN as an empty cell."""
    cells = (["" if cell != cell else cell for cell in column[rows]] for column in columns.values())
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*cells, strict=True)])
    return name


def passengers(size=900):
    """Ids, free text, categories and gaps."""
    rng = np.random.default_rng(0)
    sex, port = rng.choice(["female", "male"], size), rng.choice(["C", "Q", "S", ""], size)
    age, fare = rng.gamma(5, 6, size).round(), rng.lognormal(3, 1, size).round(2)
    score = 2.5 * (sex == "female") + (port == "C") - age / 25 + fare / 80
    tickets = rng.integers(10**4, 10**6, size)
    return {
        "PassengerId": np.arange(size) + 1,
        "name": np.array([f"Family{n}, Mx. Given" for n in range(size)]),
        "sex": sex,
        "age": np.where(rng.random(size) < 0.2, np.nan, age),
        "ticket": np.array([f"PC {n}" if n % 4 == 0 else str(n) for n in tickets]),
        "fare": fare,
        "port": port,
        "survived": (score + rng.logistic(size=size) > 0.5).astype(int),
    }


def rare_faults(size=900):
    """Raw readings, and a class that is rare."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(size, 2))
    fault = x[:, 0] + rng.normal(0, 0.3, size) > 1.7
    return {"hPa": 1013 + 5 * x[:, 0], "strain": 1e-5 * x[:, 1], "fault": fault.astype(int)}


def survey(size=900):
    """Not a single number, and three classes."""
    rng = np.random.default_rng(2)
    answers = rng.integers(3, size=(4, size))
    level = np.digitize(answers[:3].sum(axis=0) + rng.normal(0, 0.5, size), [2.5, 3.5])
    words = np.array(["never", "now and then", "often"])
    columns = {f"question {name}": words[row] for name, row in zip("abcd", answers, strict=True)}
    return columns | {"risk": np.array(["low", "medium", "high"])[level]}


def of_scikit_learn(load):
    """One of scikit-learn's data sets, shuffled, with its classes as numbers."""
    x, y = load(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return {f"x{n}": column[order] for n, column in enumerate(x.T)} | {"target": y[order]}


def usual_pipeline(columns):
    """Return the unfitted pipeline, and the features and labels that it takes."""
    *features, labels = (
        v for k, v in columns.items() if k not in ("PassengerId", "name", "ticket")
    )
    is_text = np.array([column.dtype.kind == "U" for column in features])
    encode = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), ~is_text),
        (OneHotEncoder(handle_unknown="ignore"), is_text),
    )
    table = np.column_stack([column.astype(object) for column in features])
    return make_pipeline(encode, LogisticRegression(max_iter=1000)), table, labels
