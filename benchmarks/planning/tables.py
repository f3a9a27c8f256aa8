"""`umbel cocoa` with no flags, against scikit-learn's usual pipeline, on the same held-out rows."""

import csv
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import umbel
from benchmarks.suites import Table

_GAPS = ("", "?", "NA")
_IDS = ("", "id", "name", "ticket", "cabin")  # a person drops these by hand; Umbel gets them all
_LARGE_ROWS = 5000  # a smaller table is cross-validated three times


def tables(files: Iterable[Path]) -> Table:
    """Compare on scikit-learn's own data sets, and on CSV files whose last column has classes."""
    yield ["Table", "Rows", "Classes", "Umbel", "scikit-learn", "Difference, points"]
    for name, (header, *rows) in _contents(files):
        cells = np.array(rows, object)
        folds = RepeatedKFold(n_repeats=3 if len(rows) < _LARGE_ROWS else 1, random_state=0)
        pipeline, features = _usual_pipeline(header, cells)
        labels, accuracies = cells[:, -1], []
        for old, new in folds.split(cells):
            theirs = pipeline.fit(features[old], labels[old]).predict(features[new])
            ours = _umbels_predictions(header, cells[old], cells[new])
            accuracies.append([np.mean(labels[new] == guesses) for guesses in (ours, theirs)])
        umbels, reference = np.mean(accuracies, axis=0)
        figures = f"{umbels:.1%}", f"{reference:.1%}", f"{100 * (umbels - reference):+.1f}"
        yield [name, f"{len(rows):,}", str(len(set(labels))), *figures]


def _contents(files: Iterable[Path]) -> Iterator[tuple[str, list[list[str]]]]:
    for load in (load_iris, load_wine, load_breast_cancer, load_digits):
        x, y = load(return_X_y=True)
        rows = [[*map(str, row), str(label)] for row, label in zip(x, y, strict=True)]
        header = [f"x{number}" for number in range(x.shape[1] + 1)]
        yield load.__name__.removeprefix("load_"), [header, *rows]
    for file in files:
        with file.open(newline="", encoding="utf-8") as stream:
            yield file.stem, list(csv.reader(stream, skipinitialspace=True))


def _usual_pipeline(header: Sequence[str], cells: Any) -> tuple[Any, Any]:
    """Return the pipeline, and the features for it, with NaN for a gap."""
    features = np.where(np.isin(cells, _GAPS), np.nan, cells)
    numeric, categorical = [], []
    for column in (c for c, name in enumerate(header[:-1]) if name.lower() not in _IDS):
        try:
            features[:, column] = features[:, column].astype(float)
            numeric.append(column)
        except ValueError:
            categorical.append(column)
    one_hot = OneHotEncoder(handle_unknown="ignore")
    encode = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), numeric),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), one_hot), categorical),
    )
    return make_pipeline(encode, LogisticRegression(max_iter=1000)), features


def _umbels_predictions(header: Sequence[str], old: Any, new: Any) -> Any:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, rows in (("old.csv", old), ("new.csv", new)):
            with (folder / file).open("w", newline="", encoding="utf-8") as stream:
                csv.writer(stream).writerows([header, *rows])
        umbel.train_cocoa(folder / "old.csv", holdout=False, out=folder / "model.json")
        return np.array(
            umbel.predict(folder / "model.json", folder / "new.csv").predictions, object
        )
