import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from torch import nn

from tests.splitting.models.cases import export_onnx, read, save_onnx
from umbel.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), "support LayerNorm"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.GELU("tanh")), "GELU with these settings"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.Softmax(0)), "other outputs"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.Softmax(1), nn.Linear(4, 1)), "before its end"),
        (lambda: save_onnx(("Relu", "x", {}), ("Mul", "x 0", {})), "branches"),
        (lambda: nn.Conv1d(2, 1, 2), r"give input_shape, such as \(2, 32\)"),
        (lambda: export_onnx(nn.Conv3d(1, 1, 1), (1, 1, 2, 2, 2)), "Conv .* neither one dimension"),
        (lambda: export_onnx(nn.ConvTranspose1d(1, 1, 2), (1, 1, 4)), "support ConvTranspose"),
        (lambda: export_onnx(nn.Linear(2, 3), (1, 2, 2)), "only fully connected"),
        (lambda: export_onnx(nn.Sequential(nn.Linear(4, 4), nn.Hardtanh())), "Clip with these"),
        (lambda: save_onnx(("MatMul", "x w", {}), ("Sqrt", "0", {}), w=np.eye(4)), "support Sqrt"),
        (lambda: save_onnx(("MatMul", "x w", {}), ("Cast", "0", {"to": 7}), w=np.eye(4)), "Cast"),
        (lambda: save_onnx(("MatMul", "x w", {}), w=np.eye(3)), "cannot evaluate MatMul"),
        (lambda: save_onnx(("MatMul", "x w", {}), w=np.full((4, 1), np.nan)), "NaN"),
        (lambda: save_onnx(("Relu", "x", {"domain": "mine"})), "support mine.Relu"),
        (lambda: make_pipeline(PCA(), MLPRegressor()), "support PCA"),
        (MLPClassifier, "not trained"),
        (lambda: "absent.onnx", "cannot read absent.onnx"),
        (object, "the model is a object"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(make, cause):
    with pytest.raises(InputError, match=cause):
        read(make())
