"""Loads a file of examples for training, as `umbel cocoa` and `umbel plan --data` both do."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from umbel.cocoa.config import read_cocoa_config
from umbel.cocoa.loop import train
from umbel.cocoa.pipeline import Pipeline
from umbel.cocoa.targets import read_targets
from umbel.datasets.reader import read_dataset
from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.planning.scenario import Scenario

_VALUE_BITS, _INDEX_BITS = 64, 32
_BADLY_SCALED = 5.0  # a condition number at which one device needs several times its usual rounds
_SET_BY_THE_DATA = {
    "examples": "a count of examples has no use with a file of them; leave it out",
    "local_accuracy": "a local accuracy has no use with a file of examples; give --passes",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingSetup:
    """Examples that are ready for the solvers, and the scenario that goes with them."""

    pipeline: Pipeline
    scenario: Scenario
    """The scenario, in which what the user left out comes from the data."""
    remarks: tuple[str, ...]

    def run_pilot(self, devices: int, seed: int, max_rounds: int) -> list[float]:
        """Train for at most `max_rounds`, and return the gap after 0, 1, 2... rounds."""
        states = train(self.pipeline.problem, devices, seed, self.scenario.gap, max_rounds)
        return [state.gap for state in states]


def load_training_setup(
    data: File,
    fields: Mapping[str, Any],
    *,
    label: str | int | None = None,
    drop: Sequence[str] | str = (),
    decimal: str | None = None,
    header: bool | None = None,
    skip_broken_rows: bool = False,
    positive: str | None = None,
    loss: str | None = None,
    solver: str = "sdca",
    passes: int | None = None,
    momentum: bool | None = None,
    intercept: bool = True,
    scale: bool | None = None,
) -> TrainingSetup:
    """Read and prepare the examples. `fields` are the `Scenario` fields that the user gave."""
    if not isinstance(data, str | os.PathLike):
        raise InputError(
            "the examples must be the name of a file; for arrays, use umbel.estimators"
        )
    file = user_path(data, "the data")
    for field in _SET_BY_THE_DATA.keys() & fields.keys():
        raise InputError(_SET_BY_THE_DATA[field])
    scenario = Scenario(**{"gamma": 1.0, **fields})
    config = read_cocoa_config(
        "--",
        loss=loss or "ridge",
        regularization=scenario.regularization,
        gamma=scenario.gamma or "average",
        solver=solver,
        passes=passes,
        momentum=momentum,
    )
    dataset = read_dataset(
        file,
        None if label is None else str(label),
        drop=[drop] if isinstance(drop, str) else list(map(str, drop)),
        decimal=decimal,
        header=header,
        skip_broken_rows=skip_broken_rows,
        is_mixed=True,
    )
    targets = read_targets(dataset, loss and config.loss, positive, str(file))
    size = len(targets.values)
    if "regularization" not in fields and scale is not False:  # it is scikit-learn's C = 1
        config = replace(config, regularization=1 / size)
    config = replace(config, loss=targets.loss)
    pipeline = Pipeline(dataset, targets, config, scale=scale, intercept=intercept)
    defaults: dict[str, Any] = {"gap": pipeline.problem.default_gap, **_sizes(pipeline)}
    scenario = replace(
        scenario,
        examples=size,
        regularization=config.regularization,
        local_accuracy=1 / config.passes,
        **{name: value for name, value in defaults.items() if name not in fields},
    )
    remarks = list(dataset.remarks)
    if encoding := pipeline.encoding:
        described = *encoding.describe_categories(), *encoding.describe_gaps(dataset)
        remarks += [f"{file.name}: {each}" for each in described]
    remarks += targets.remarks
    mean_square = np.mean(pipeline.problem.labels**2)
    if targets.loss == "ridge" and 20 * fields.get("gap", 0) > mean_square > 0:
        remarks.append("--gap is over a tenth of the objective of all-zero weights; lower it")
    if scale is False and pipeline.problem.condition_number(1) > _BADLY_SCALED:
        remarks.append("the problem is badly conditioned, so --no-scale may cost many rounds")
    return TrainingSetup(pipeline=pipeline, scenario=scenario, remarks=tuple(remarks))


def _sizes(pipeline: Pipeline) -> dict[str, float]:
    """Return the bits of an example with its label, of an update and of the model."""
    problem, scaling = pipeline.problem, pipeline.scaling
    row_bits = (scaling.width + scaling.has_intercept) * _VALUE_BITS
    example_bits: float = row_bits
    # A LIBSVM file may be trained on as a dense matrix of only the columns that it uses.
    features = problem.features if sparse.issparse(problem.features) else pipeline.dataset.features
    if sparse.issparse(features):
        example_bits = min(row_bits, features.nnz / problem.size * (_VALUE_BITS + _INDEX_BITS))
    return {
        "example_bits": example_bits + _VALUE_BITS,
        "update_bits": row_bits * problem.outputs,
        "model_bits": row_bits * problem.outputs,
    }
