import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from tests.splitting.models.cases import CLOSE, INPUTS, export_onnx, read
from umbel.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6)
        self.rest = nn.Sequential(
            nn.Dropout(), nn.Linear(6, 5), nn.SiLU(), nn.Linear(5, 5), nn.ReLU6()
        )
        self.last = nn.Linear(5, 3)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = functional.leaky_relu(self.first(x.view(x.size(0), -1)), 0.2)
        return torch.log_softmax(self.last(self.rest(self.norm(x))), dim=1)


@pytest.mark.parametrize("through_onnx", [False, True])
def test_a_torch_module_keeps_its_outputs_and_its_pruning(through_onnx):
    torch.manual_seed(0)
    module = Mixed()
    prune.l1_unstructured(module.last, "weight", 7)
    network = read(export_onnx(module, (1, 2, 2)) if through_onnx else module)
    assert through_onnx or module.training
    assert network.sizes == (4, 6, 5, 5, 3)
    assert network.masks[-1].sum() == 15 - 7
    np.testing.assert_allclose(
        network(INPUTS), module.eval()(torch.tensor(INPUTS)).detach(), **CLOSE
    )


@pytest.mark.parametrize(
    "part", [nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.ELU(0.5), nn.GELU(), nn.LeakyReLU()]
)
def test_each_activation_is_the_same_from_torch_and_from_onnx(part):
    module = nn.Sequential(part, nn.Linear(4, 3), nn.BatchNorm1d(3), part, nn.BatchNorm1d(3)).eval()
    for network in (read(module), read(export_onnx(module))):
        np.testing.assert_allclose(network(INPUTS), module(torch.tensor(INPUTS)).detach(), **CLOSE)


def test_work_that_tracing_cannot_see_is_refused():
    class Clamping(nn.Module):
        def forward(self, x):
            x.data.clamp_(-6, 6)
            return x

    with pytest.raises(InputError, match="branches"):
        read(nn.Sequential(nn.Linear(4, 2), Clamping()))
    hooked = nn.Linear(4, 2)
    hooked.register_forward_hook(lambda _module, _inputs, outputs: outputs.clamp(max=6))
    with pytest.raises(InputError, match="Linear has a hook"):
        read(hooked)


def test_arithmetic_with_numbers_is_folded_into_a_torch_module():
    class Scaling(nn.Module):
        def forward(self, x):
            return 1 - (x / 255 - 0.5) * 2 + 3

    model = nn.Sequential(Scaling(), nn.Linear(4, 2))
    np.testing.assert_allclose(
        read(model)(INPUTS), model(torch.from_numpy(INPUTS)).detach(), **CLOSE
    )
