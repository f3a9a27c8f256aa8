"""Reads a torch module by tracing its `forward`, so layers may be modules or plain functions.

A plain chain of dense layers is read here. Any other module goes through ONNX.
"""

import io
import math
import operator
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.fx.operator_schemas import normalize_function

from umbel.errors import InputError
from umbel.extras import require
from umbel.splitting.models.activations import ACTIVATIONS, DEFAULT_ALPHAS, Activation
from umbel.splitting.models.builder import NetworkBuilder, probe_inputs
from umbel.splitting.models.graph_network import MAX_ACTIVATIONS, AnyNetwork, check_limit
from umbel.splitting.models.network import DenseNetwork
from umbel.units import whole_number

# nn.LeakyReLU and functional.leaky_relu do the same, so names are compared as `_key` spells them.
_ACTIVATION_NAMES = {name.replace("_", ""): name for name in ACTIVATIONS}
_RESHAPES = {"flatten", "view", "reshape", "squeeze", "unsqueeze", "contiguous", "float"}
_RESHAPES |= {"dropout", "dropout1d", "alphadropout"}
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "div": "div"}
_SUPPORTED = {*_ACTIVATION_NAMES, *_RESHAPES, *_ARITHMETIC, "softmax", "logsoftmax"}
_TOLERANCE = 1e-2
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)
_SHAPES = {"size", "shape", "ndim", "dtype", "device"}


def read_torch(module: nn.Module, input_shape: Sequence[int] | None = None) -> AnyNetwork:
    """Return the network that the module computes in `eval()` mode. The module is not changed."""
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("the module is TorchScript; give the plain module, or export it to ONNX")
    modes = [(part, part.training) for part in module.modules()]
    try:
        with torch.no_grad():
            return _read_any(nn.Sequential(module).eval(), input_shape)
    finally:
        for part, is_training in modes:
            part.training = is_training


def _read_any(module: nn.Module, input_shape: Sequence[int] | None) -> AnyNetwork:
    for each in module.modules():
        hooks = (*each._forward_hooks.values(), *each._forward_pre_hooks.values())
        if any(
            not str(getattr(hook, "__module__", "")).startswith("torch.nn.utils") for hook in hooks
        ):
            raise InputError(f"{type(each).__name__} has a hook, which no node can run; remove it")
    if input_shape is not None:
        sizes = [whole_number(size, "a size in input_shape") for size in input_shape]
        # A shape that has a batch in front is tried too, since torch users often write that.
        return _through_onnx(module, [[1, *sizes], *([sizes] if sizes[:1] == [1] else [])])
    if convolution := next((m for m in module.modules() if isinstance(m, _CONVOLUTIONS)), None):
        example = (convolution.in_channels, *[32] * len(convolution.kernel_size))
        raise InputError(
            f"the module has a {type(convolution).__name__}, so Umbel needs the shape of one "
            f"example; give input_shape, such as {example}"
        )
    try:
        graph = fx.Tracer().trace(module)
    except Exception as error:  # tracing runs the user's own code
        raise InputError(f"torch.fx cannot trace the module ({error}); export it to ONNX") from None
    first = next((m for m in module.modules() if isinstance(m, nn.Linear)), None)
    if first and any(_key(_name(n)) == "add" and len(n.all_input_nodes) == 2 for n in graph.nodes):
        return _through_onnx(module, [[1, first.in_features]])
    return _read(module, graph)


def _through_onnx(module: nn.Module, shapes: list[list[int]]) -> AnyNetwork:
    """Read a module with torch's own exporter, for the first of the shapes that it accepts."""
    require("split", "onnx")
    from umbel.splitting.models.onnx_file import read_onnx

    content, like, errors = io.BytesIO(), next(module.parameters(), torch.zeros(0)), []
    for shape in shapes:
        check_limit(math.prod(shape), MAX_ACTIVATIONS, "activations")
        try:
            with warnings.catch_warnings(action="ignore"):
                warnings.filterwarnings("error", "Converting a tensor to a Python")  # as in an `if`
                example = torch.zeros(shape).to(like)
                torch.onnx.export(module, (example,), content, dynamo=False)  # type: ignore[arg-type]
        except Exception as error:  # exporting runs the user's own code
            errors.append(str(error).partition("\n")[0][:300])
        else:
            network = read_onnx(content.getvalue(), Path("the module"))[0]
            _check_export(module, network, example)
            return network
    raise InputError(f"torch cannot export the module for an input of {shapes[0]}: {errors[0]}")


def _check_export(module: nn.Module, network: AnyNetwork, example: torch.Tensor) -> None:
    """Refuse a module that does work which the exporter's trace has missed."""
    for probe in (size * probe_inputs(*example.shape) for size in (1, 100)):
        expected = _array(module(torch.tensor(probe).to(example))).ravel()
        tolerance = _TOLERANCE * max(1, np.abs(expected).max())
        if not np.allclose(network(probe.reshape(1, -1))[0], expected, 0, tolerance):
            raise InputError(
                "exported to ONNX, the module gives other outputs than it does itself; "
                "use 32-bit floats, and only torch's own operators on whole tensors"
            )


def _read(module: nn.Module, graph: fx.Graph) -> DenseNetwork:
    steps = _steps(module, graph)
    first = next((part for _, part, _ in steps if isinstance(part, nn.Linear)), None)
    for name, part, _ in steps:
        if _key(name) not in _SUPPORTED and not isinstance(part, nn.Linear | nn.BatchNorm1d):
            raise _unsupported(name)
    if first is None:
        raise InputError("the module has no Linear layer")
    builder, probe = NetworkBuilder(first.in_features), probe_inputs(3, first.in_features)
    try:  # this also brings up to date the weights that torch.nn.utils.prune has masked
        expected = _array(module(torch.from_numpy(probe).to(first.weight)))
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(f"the module fails on rows of {builder.width} inputs: {error}") from None
    for step in steps:
        _apply(builder, *step)
    return builder.build(probe, expected)


def _steps(module: nn.Module, graph: fx.Graph) -> list[tuple[str, Any, dict[str, Any]]]:
    """Return each traced operation's name, its submodule or None, and its settings."""
    steps: list[tuple[str, Any, dict[str, Any]]] = []
    node = next(iter(graph.nodes))
    while True:
        users = [user for user in node.users if _name(user) not in _SHAPES]
        if len(users) != 1:
            raise InputError(
                f'the module branches at "{node.name}"; Umbel joins branches only by adding them'
            )
        (node,) = users
        if node.op == "output":
            return steps
        if node.op == "call_module":
            part = module.get_submodule(node.target)
            steps.append((type(part).__name__, part, vars(part)))
        else:
            steps.append((_name(node), None, _settings(node)))


def _apply(builder: NetworkBuilder, name: str, part: Any, settings: dict[str, Any]) -> None:
    key = _key(name)
    if isinstance(part, nn.Linear):
        builder.linear(_array(part.weight), _array(part.bias))
    elif isinstance(part, nn.BatchNorm1d) and part.running_var is not None:
        mean, variance = _array(part.running_mean), _array(part.running_var) + part.eps
        builder.normalise(mean, variance, _array(part.weight, 1.0), _array(part.bias))
    elif key in _ACTIVATION_NAMES and settings.get("approximate", "none") == "none":
        default = DEFAULT_ALPHAS.get(_ACTIVATION_NAMES[key], 0.0)
        alpha = settings.get("negative_slope", settings.get("alpha", default))
        builder.activate(Activation(_ACTIVATION_NAMES[key], float(alpha)))
    elif key in ("softmax", "logsoftmax"):
        builder.end_with("softmax" if key == "softmax" else "log_softmax")
    elif key in _ARITHMETIC and "constant" in settings:
        if not builder.arithmetic(_ARITHMETIC[key], **settings):
            raise _unsupported("division by the data, or by zero")
    elif key not in _RESHAPES:
        raise _unsupported(f"{name} with these settings")


def _settings(node: fx.Node) -> dict[str, Any]:
    constants = [argument for argument in node.args if isinstance(argument, int | float)]
    if _key(_name(node)) in _ARITHMETIC and len(constants) == 1 and not node.kwargs:
        return {"constant": constants[0], "is_data_first": isinstance(node.args[0], fx.Node)}
    if _key(_name(node)) in ("leakyrelu", "elu") and callable(node.target):
        named = normalize_function(node.target, node.args, node.kwargs, None, None, True)
        return dict(named.kwargs if named else node.kwargs)
    return dict(node.kwargs)


def _name(node: fx.Node) -> str:
    if node.target is operator.getitem:
        return "indexing"
    if node.target is getattr:
        return str(node.args[1])
    return str(getattr(node.target, "__name__", node.target)) if node.op != "call_module" else ""


def _key(name: str) -> str:
    return name.lower().replace("_", "")


def _array(tensor: Any, default: float = 0.0) -> Any:
    return default if tensor is None else tensor.detach().cpu().double().numpy()


def _unsupported(name: str) -> InputError:
    return InputError(
        f"Umbel does not support {name} in a dense network; give the module without it, or for "
        "pooling and convolutions give input_shape"
    )
