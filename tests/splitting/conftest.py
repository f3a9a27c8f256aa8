import warnings

import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from umbel.splitting.arrays import single_threaded_blas


@pytest.fixture(scope="session")
def digits():
    """A 64-32-10 network, the examples that it was trained on, and others."""
    inputs, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(inputs / 16, labels, random_state=0, stratify=labels)
    with warnings.catch_warnings(action="ignore"), single_threaded_blas():
        model = MLPClassifier(hidden_layer_sizes=(32,), max_iter=300, random_state=0).fit(x, y)
    return model, (x, y), (test_x, test_y)
