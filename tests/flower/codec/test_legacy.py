"""The readers against what Flower's own code writes, so that a renamed record is noticed."""

import numpy as np
import pytest
from flwr.common import Code, EvaluateRes, FitRes, Status, ndarrays_to_parameters

from umbel.flower.codec.legacy import is_fit_result, legacy_error_in, legacy_metrics_in
from umbel.flower.patches.versions import recorddict_compat as compat


@pytest.mark.parametrize(
    ("status", "error"),
    [(Status(Code.OK, "fine"), None), (Status(Code.FIT_NOT_IMPLEMENTED, "no fit"), "no fit")],
)
def test_replies_to_fit_and_evaluate_are_read(status, error):
    parameters, metrics = ndarrays_to_parameters([np.ones(1)]), {"accuracy": 0.5}
    fit = compat.fitres_to_recorddict(FitRes(status, parameters, 1, metrics), keep_input=True)
    evaluate = compat.evaluateres_to_recorddict(EvaluateRes(status, 1.0, 1, metrics))
    assert (is_fit_result(fit), is_fit_result(evaluate)) == (True, False)
    for content in (fit, evaluate):
        assert (dict(legacy_metrics_in(content)), legacy_error_in(content)) == (metrics, error)
