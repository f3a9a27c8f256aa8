"""Loads a file of examples for training, as `umbel cocoa` and `umbel plan --data` both do."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from umbel.cocoa.config import read_cocoa_config
from umbel.cocoa.loop import train
from umbel.cocoa.problem import CocoaProblem
from umbel.cocoa.scaling import FeatureScaling, prepare
from umbel.cocoa.targets import read_targets
from umbel.datasets.reader import read_dataset
from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.planning.scenario import Scenario

_VALUE_BITS, _INDEX_BITS = 64, 32
_SET_BY_THE_DATA = {
    "examples": "a count of examples has no use with a file of them; leave it out",
    "local_accuracy": "a local accuracy has no use with a file of examples; give --passes",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingSetup:
    """Examples that are ready for the solvers, and the scenario that goes with them."""

    problem: CocoaProblem
    scaling: FeatureScaling
    offset: float
    """What was subtracted from the labels, and must be added to the intercept."""
    feature_names: tuple[str, ...] | None
    positive: str | None
    scenario: Scenario
    """The scenario, in which sizes and a gap that the user left out come from the data."""
    remarks: tuple[str, ...]

    def run_pilot(self, devices: int, seed: int, max_rounds: int) -> list[float]:
        """Train for at most `max_rounds`, and return the gap after 0, 1, 2... rounds."""
        states = train(self.problem, devices, seed, self.scenario.gap, max_rounds)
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
    intercept: bool = False,
    scale: bool = False,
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
    )
    targets = read_targets(dataset, loss and config.loss, positive, str(file))
    features, scaling = prepare(dataset.features, scale=scale, intercept=intercept)
    offset = scaling.offset(targets.loss, targets.values)
    problem = CocoaProblem(features, targets.values - offset, replace(config, loss=targets.loss))
    row_bits = (scaling.width + intercept) * _VALUE_BITS
    example_bits: float = row_bits
    if sparse.issparse(features):
        example_bits = min(row_bits, features.nnz / problem.size * (_VALUE_BITS + _INDEX_BITS))
    defaults: dict[str, Any] = {
        "gap": problem.default_gap,
        "example_bits": example_bits + _VALUE_BITS,
        "update_bits": row_bits,
        "model_bits": row_bits,
    }
    remarks = list(dataset.remarks)
    if loss is None:
        remarks.append(f"with no --loss, these labels get {targets.loss}")
    if targets.loss == "ridge" and 20 * fields.get("gap", 0) > np.mean(problem.labels**2) > 0:
        remarks.append("--gap is over a tenth of the objective of all-zero weights; lower it")
    if problem.has_momentum and momentum is None:
        remarks.append(
            "the problem is badly conditioned, so the server adds momentum; "
            "--no-momentum turns that off" + ("" if scale else ", and --scale may save many rounds")
        )
    return TrainingSetup(
        problem=problem,
        scaling=scaling,
        offset=offset,
        feature_names=dataset.feature_names,
        positive=targets.positive,
        scenario=replace(
            scenario,
            examples=problem.size,
            local_accuracy=1 / config.passes,
            **{name: value for name, value in defaults.items() if name not in fields},
        ),
        remarks=tuple(remarks),
    )
