"""Saves a linear model as JSON, and reads it back. docs/cocoa.md describes the file."""

import json
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from umbel.cocoa.config import LOSS_NAMES
from umbel.cocoa.encoding import TableEncoding
from umbel.cocoa.model import LinearModel
from umbel.datasets.dataset import TableColumn, TableSchema
from umbel.errors import InputError
from umbel.files import LINEAR_MODEL, File, check_size, user_path, write_new
from umbel.formats import check_format, check_json_size, read_json
from umbel.units import parse_choice
from umbel.validation import InputModel, parsed_by, validate

FORMAT_VERSION = 1

_Numbers = Annotated[list[float], Field(fail_fast=True)]


class _StoredColumn(InputModel):
    name: str
    number: int = Field(ge=1)

    def column(self) -> TableColumn:
        return TableColumn(self.name, self.number)


class _StoredNumericColumn(_StoredColumn):
    fill: float


class _StoredCategoricalColumn(_StoredColumn):
    categories: list[str] = Field(min_length=1, fail_fast=True)


class _StoredTable(InputModel):
    width: int
    label: _StoredColumn
    numeric: list[_StoredNumericColumn] = Field(fail_fast=True)
    categorical: list[_StoredCategoricalColumn] = Field(fail_fast=True)

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        numbers = [column.number for column in (self.label, *self.numeric, *self.categorical)]
        if not 1 < len(numbers) == len(set(numbers)) or max(numbers) > self.width:
            raise ValueError("needs a label and a feature, with different numbers up to its width")
        if any(len(set(each.categories)) < len(each.categories) for each in self.categorical):
            raise ValueError("has a category twice")
        return self

    def encoding(self) -> TableEncoding:
        schema = TableSchema(
            numeric=tuple(each.column() for each in self.numeric),
            categorical=tuple(each.column() for each in self.categorical),
            label=self.label.column(),
            width=self.width,
        )
        fills = tuple(each.fill for each in self.numeric)
        return TableEncoding(schema, fills, tuple(tuple(c.categories) for c in self.categorical))


class _StoredLinearModel(InputModel):
    loss: Annotated[str, parsed_by(parse_choice, choices=LOSS_NAMES)]
    classes: list[str] = Field(fail_fast=True)
    table: _StoredTable | None
    first_index: int = Field(ge=0, le=1)
    intercepts: _Numbers
    weights: list[_Numbers] = Field(fail_fast=True)

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if len(self.classes) == 1 or not (self.classes or self.loss == "ridge"):
            raise ValueError("needs two classes or more")
        outputs = len(self.classes) if len(self.classes) > 2 else 1
        if not len(self.weights) == len(self.intercepts) == outputs:
            raise ValueError(f"needs {outputs} of both intercepts and rows of weights")
        width = len(self.table.encoding().feature_names() if self.table else self.weights[0])
        if any(len(row) != width for row in self.weights):
            raise ValueError(f"needs {width:,} weights in each row")
        return self


def write_model(file: File, model: LinearModel) -> None:
    """Write a new file, unless it would be too large to read again."""
    document = {
        "format": FORMAT_VERSION,
        "loss": model.loss,
        "classes": model.classes,
        "table": model.encoding and _table_document(model.encoding),
        "first_index": model.first_index,
        "intercepts": model.intercepts.tolist(),
        "weights": model.weights.tolist(),
    }
    text = json.dumps(document, allow_nan=False) + "\n"
    check_size(len(text), LINEAR_MODEL, "the model")
    check_json_size(text.encode(), LINEAR_MODEL, "the model")
    write_new(file, text)


def read_model(file: File) -> LinearModel:
    """Read a file that `write_model` wrote."""
    path = user_path(file, "the model")
    advice = "give a file that umbel cocoa --out has written"
    try:
        document = read_json(path, LINEAR_MODEL)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}; {advice}") from None
    if not (isinstance(document, dict) and {"format", "intercepts"} <= document.keys()):
        raise InputError(f"{path} is no linear model; {advice}")
    check_format(document.pop("format"), FORMAT_VERSION, path)
    stored = validate(_StoredLinearModel, document, path, advice=advice)
    return LinearModel(
        loss=stored.loss,
        classes=tuple(stored.classes),
        weights=np.array(stored.weights),
        intercepts=np.array(stored.intercepts),
        encoding=stored.table.encoding() if stored.table else None,
        first_index=stored.first_index,
    )


def _table_document(encoding: TableEncoding) -> dict[str, Any]:
    schema = encoding.schema
    return {
        "width": schema.width,
        "label": schema.label and schema.label._asdict(),
        "numeric": [
            {**column._asdict(), "fill": fill}
            for column, fill in zip(schema.numeric, encoding.fills, strict=True)
        ],
        "categorical": [
            {**column._asdict(), "categories": known}
            for column, known in zip(schema.categorical, encoding.categories, strict=True)
        ],
    }
