import numpy as np
import pytest
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from tests.splitting.models.cases import CLOSE, INPUTS, read
from umbel.splitting.loading import load_network

pytestmark = pytest.mark.filterwarnings("ignore")


def test_scikit_learns_objects_keep_their_outputs():
    settings = {"hidden_layer_sizes": (5,), "max_iter": 5}
    for classes in (2, 3):
        model = make_pipeline(StandardScaler(), MLPClassifier(activation="logistic", **settings))
        model.fit(INPUTS, np.arange(40) % classes)
        np.testing.assert_allclose(
            read(model)(INPUTS)[:, -1], model.predict_proba(INPUTS)[:, -1], **CLOSE
        )
    model = make_pipeline(MinMaxScaler(), MLPRegressor(**settings)).fit(INPUTS, INPUTS[:, :2])
    np.testing.assert_allclose(read(model)(INPUTS), model.predict(INPUTS), **CLOSE)


def test_inputs_too_far_from_zero_for_32_bits_are_remarked_on():
    model = make_pipeline(StandardScaler(), MLPRegressor(max_iter=1, random_state=0))
    model.fit(INPUTS * 1e-3 + np.float64(52), INPUTS[:, 0])
    assert "subtract a constant first" in load_network(model, 0)[1][0]
