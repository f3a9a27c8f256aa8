"""Reads scikit-learn's multi-layer perceptrons, alone or after scalers in a pipeline."""

import warnings
from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from umbel.errors import InputError
from umbel.splitting.models.activations import ACTIVATIONS, Activation
from umbel.splitting.models.builder import NetworkBuilder, probe_inputs
from umbel.splitting.models.labels import class_name
from umbel.splitting.models.network import DenseNetwork

_SCALERS = (StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler)


def read_sklearn(model: Any) -> tuple[DenseNetwork, list[str]]:
    """Return the network, with the scalers folded into its first layer, and remarks."""
    steps = [step for _, step in model.steps] if isinstance(model, Pipeline) else [model]
    *scalers, last = [step for step in steps if step not in (None, "passthrough")]
    for step in (*scalers, last):
        kinds = (MLPClassifier, MLPRegressor) if step is last else _SCALERS
        if not isinstance(step, kinds) or getattr(step, "clip", False):
            raise InputError(
                f"Umbel does not support {type(step).__name__}; "
                "give an MLPClassifier or an MLPRegressor, alone or after scalers that do not clip"
            )
        if not hasattr(step, "n_features_in_"):
            raise InputError(f"the {type(step).__name__} is not trained; call its fit first")
    builder = NetworkBuilder(last.n_features_in_)
    probe = probe_inputs(3, builder.width)
    with warnings.catch_warnings(action="ignore"):  # sklearn warns of missing column names
        for scaler in scalers:
            at_zero, at_one = scaler.transform(np.outer([0.0, 1.0], np.ones(builder.width)))
            builder.affine(at_one - at_zero, at_zero)
        _add_layers(builder, last)
        if isinstance(last, MLPRegressor):
            return builder.build(probe, model.predict(probe)), builder.remarks
        builder.classes = tuple(map(class_name, last.classes_))
        return builder.build(
            probe, model.predict_proba(probe)[:, -builder.width :]
        ), builder.remarks


def _add_layers(builder: NetworkBuilder, model: Any) -> None:
    names = [model.activation] * (len(model.coefs_) - 1) + [model.out_activation_]
    for weights, bias, name in zip(model.coefs_, model.intercepts_, names, strict=True):
        builder.linear(weights.T, bias)
        if name == "softmax":
            builder.end_with("softmax")
        elif name in (*ACTIVATIONS, "logistic"):
            builder.activate(Activation("sigmoid" if name == "logistic" else name))
        else:
            raise InputError(f'Umbel does not support the activation "{name}"')
