"""Reads a torch module by tracing its `forward`, so layers may be modules or plain functions."""

import operator
from typing import Any

import torch
from torch import fx, nn
from torch.fx.operator_schemas import normalize_function

from umbel.errors import InputError
from umbel.splitting.models.activations import ACTIVATIONS, DEFAULT_ALPHAS, Activation
from umbel.splitting.models.builder import NetworkBuilder, probe_inputs
from umbel.splitting.models.network import DenseNetwork

# nn.LeakyReLU and functional.leaky_relu do the same, so names are compared as `_key` spells them.
_ACTIVATION_NAMES = {name.replace("_", ""): name for name in ACTIVATIONS}
_RESHAPES = {"flatten", "view", "reshape", "squeeze", "unsqueeze", "contiguous", "float"}
_RESHAPES |= {"dropout", "dropout1d", "alphadropout"}
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "div": "div"}
_SUPPORTED = {*_ACTIVATION_NAMES, *_RESHAPES, *_ARITHMETIC, "softmax", "logsoftmax"}
_SHAPES = {"size", "shape", "ndim", "dtype", "device"}


def read_torch(module: nn.Module) -> DenseNetwork:
    """Return the network that the module computes in `eval()` mode. The module is not changed."""
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("the module is TorchScript; give the plain module, or export it to ONNX")
    modes = [(part, part.training) for part in module.modules()]
    try:
        with torch.no_grad():
            return _read(nn.Sequential(module).eval())
    finally:
        for part, is_training in modes:
            part.training = is_training


def _read(module: nn.Module) -> DenseNetwork:
    for each in module.modules():
        hooks = (*each._forward_hooks.values(), *each._forward_pre_hooks.values())
        if any(
            not str(getattr(hook, "__module__", "")).startswith("torch.nn.utils") for hook in hooks
        ):
            raise InputError(f"{type(each).__name__} has a hook, which no node can run; remove it")
    steps = _steps(module)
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


def _steps(module: nn.Module) -> list[tuple[str, Any, dict[str, Any]]]:
    """Trace the module. Returns each operation's name, its submodule or None, and its settings."""
    try:
        graph = fx.Tracer().trace(module)
    except Exception as error:  # tracing runs the user's own code
        raise InputError(f"torch.fx cannot trace the module ({error}); export it to ONNX") from None
    steps: list[tuple[str, Any, dict[str, Any]]] = []
    node = next(iter(graph.nodes))
    while True:
        users = [user for user in node.users if _name(user) not in _SHAPES]
        if len(users) != 1:
            raise InputError(
                f'the module branches at "{node.name}"; '
                "Umbel splits a plain chain of layers, with no skip connections"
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
        f"Umbel does not support {name}; it splits fully connected layers, so give only that part"
    )
