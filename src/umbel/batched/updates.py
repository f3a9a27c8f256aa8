"""The updates of SGD, Adam and AdamW, each in as few kernels as PyTorch has for it.

The optimizer's own `step` spends longer in Python than a small model's update takes. These
functions follow its settings, and keep its state as it would.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Group = dict[str, Any]
"""One of an optimizer's `param_groups`."""

_FLOATS = (torch.float32, torch.float64)


class Product(NamedTuple):
    """A dense layer's gradient, as the two matrices whose product it is."""

    weight: Tensor | None
    bias: Tensor | None
    """Each is None if it is frozen or absent."""
    inputs: Tensor
    gradient: Tensor
    """That of the layer's outputs."""


class Gradients(NamedTuple):
    """What a backward pass has found. A parameter that was used twice is listed twice."""

    products: list[Product]
    tensors: list[tuple[Tensor, Tensor]]
    """Each other parameter, with its gradient."""


def optimizer_obstacle(optimizer: Optimizer) -> str | None:
    """Say why the optimizer's own `step` must be called, if it must."""
    if type(optimizer) not in (SGD, Adam, AdamW):
        return f"its optimizer is {type(optimizer).__name__}, and not SGD, Adam or AdamW"
    fields = vars(optimizer)
    if (
        fields["_optimizer_step_pre_hooks"]
        or fields["_optimizer_step_post_hooks"]
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or "zero_grad" in fields
        or not is_pytorchs_own(optimizer.step)  # a scheduler wraps it, to note that it was called
    ):
        return "its optimizer has a hook, or a method that was replaced"
    for group in optimizer.param_groups:
        if group["differentiable"] or group["fused"] or group.get("capturable"):
            return "its optimizer is fused, capturable or differentiable"
        for setting in (group["lr"], group["weight_decay"], *group.get("betas", ())):
            if type(setting) is not float and isinstance(setting, Tensor):
                return "a setting of its optimizer is a tensor"
    return None


def is_pytorchs_own(function: Any) -> bool:
    """Whether a function or method is PyTorch's, and so is all that it wraps."""
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


class Updates:
    """Takes the steps of an optimizer for which `optimizer_obstacle` finds nothing."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._is_sgd = type(optimizer) is SGD
        self._ones: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}
        self.rates: dict[int, float | None] = {}
        """By the id of each parameter without hooks, its learning rate if its SGD is plain."""

    def read_settings(self) -> None:
        """Look at the optimizer's groups, which the app may have changed."""
        self.rates = rates = {}
        for group in self._optimizer.param_groups:
            is_plain = self._is_sgd and not (
                group["momentum"] or group["weight_decay"] or group["maximize"]
            )
            for parameter in group["params"]:
                if not (parameter._backward_hooks or parameter._post_accumulate_grad_hooks):
                    rates[id(parameter)] = group["lr"] if is_plain else None

    def apply(self, found: Gradients) -> None:
        """Take a step with these gradients.

        Plain SGD adds a product straight into its parameter, so that it is never stored.
        """
        self._optimizer._opt_called = True  # type: ignore[attr-defined] # for its scheduler
        tensors = found.tensors
        for weight, bias, inputs, gradient in found.products:
            transposed = gradient.t()
            if weight is not None:
                if (rate := self.rates[id(weight)]) is None:
                    tensors.append((weight, transposed.mm(inputs)))
                else:
                    weight.addmm_(transposed, inputs, alpha=-rate)
            if bias is not None:
                if (rate := self.rates[id(bias)]) is None:
                    tensors.append((bias, gradient.sum(0)))
                else:
                    bias.addmv_(transposed, self._ones_for(gradient), alpha=-rate)
        if tensors:
            self._apply_tensors(tensors)

    def _apply_tensors(self, tensors: list[tuple[Tensor, Tensor]]) -> None:
        is_stored = False
        for parameter, gradient in tensors:
            # On a GPU, one kernel for all parameters takes less time than one for each.
            if (rate := self.rates[id(parameter)]) is not None and parameter.is_cpu:
                parameter.add_(gradient, alpha=-rate)
            else:
                _store_gradient(parameter, gradient)
                is_stored = True
        if is_stored:
            self.apply_stored()

    def apply_stored(self) -> None:
        """Take a step with the parameters' `grad`, and drop that."""
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        left: list[Tensor] = []
        for group in self._optimizer.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if parameters and self._update_fused(group, parameters):
                for parameter in parameters:
                    parameter.grad = None
            else:
                left += parameters
        if left:
            with torch.inference_mode(False):  # or its state could never be updated in place again
                self._optimizer.step()
            for parameter in left:
                parameter.grad = None

    def _ones_for(self, gradient: Tensor) -> Tensor:
        """A product with these sums over the batch."""
        key = gradient.shape[0], gradient.dtype, gradient.device
        if (ones := self._ones.get(key)) is None:
            ones = self._ones[key] = gradient.new_ones(key[0])
        return ones

    def _update_fused(self, group: Group, parameters: list[Any]) -> bool:
        """Update a group with one kernel if that is possible, and say whether it was."""
        gradients = [parameter.grad for parameter in parameters]
        has_state = not self._is_sgd or group["momentum"]
        states = [self._optimizer.state[p] for p in parameters] if has_state else []
        first = "momentum_buffer" if self._is_sgd else "step"
        if len({state.get(first) is None for state in states}) > 1:
            return False  # some were frozen until now
        if not _can_fuse(parameters, gradients, states):
            return False
        if self._is_sgd:
            _step_sgd(group, parameters, gradients, states)
        else:
            is_decoupled = group.get("decoupled_weight_decay", type(self._optimizer) is AdamW)
            _step_adam(group, parameters, gradients, states, is_decoupled)
        return True


def _store_gradient(parameter: Tensor, gradient: Tensor) -> None:
    """Add to a parameter's gradient, in the parameter's order of memory, as autograd does."""
    if parameter.grad is not None:
        gradient = parameter.grad + gradient
    if gradient.is_sparse:
        parameter.grad = gradient
    elif parameter.is_contiguous():
        parameter.grad = gradient.contiguous()
    else:
        parameter.grad = torch.empty_like(parameter).copy_(gradient)


def _can_fuse(
    parameters: list[Tensor], gradients: list[Tensor], states: list[dict[str, Any]]
) -> bool:
    """The fused kernels take one type on one device, and walk through memory in its order."""
    dtype, device = parameters[0].dtype, parameters[0].device
    kept = [v for state in states for k, v in state.items() if k != "step" and v is not None]
    return (
        dtype in _FLOATS
        and device.type in ("cpu", "cuda")
        and all(
            type(tensor) in (nn.Parameter, Tensor)
            and tensor.dtype is dtype
            and tensor.device == device
            and tensor.layout is torch.strided
            and tensor.is_contiguous()
            for tensor in (*parameters, *gradients, *kept)
        )
    )


def _step_sgd(
    group: Group, parameters: list[Tensor], gradients: list[Tensor], states: list[dict[str, Any]]
) -> None:
    is_first = bool(states) and states[0].get("momentum_buffer") is None
    if is_first:
        _start_states(parameters, states, ("momentum_buffer",))
    torch._fused_sgd_(
        parameters,
        gradients,
        [state["momentum_buffer"] for state in states],
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        lr=group["lr"],
        dampening=group["dampening"],
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        is_first_step=is_first,
    )


def _step_adam(
    group: Group,
    parameters: list[Tensor],
    gradients: list[Tensor],
    states: list[dict[str, Any]],
    is_decoupled: bool,
) -> None:
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]
    if "step" not in states[0]:
        _start_states(parameters, states, ("step", *names))
    steps = [state["step"] for state in states]
    torch._foreach_add_(steps, 1)
    if not parameters[0].is_cpu:  # the optimizer counts on the CPU, and the kernel reads the GPU
        counts = [step.item() for step in steps]
        there = {n: parameters[0].new_full((), n, dtype=torch.float32) for n in set(counts)}
        steps = [there[count] for count in counts]
    moments = [[state[name] for state in states] for name in names]
    (torch._fused_adamw_ if is_decoupled else torch._fused_adam_)(
        parameters,
        gradients,
        moments[0],
        moments[1],
        moments[2] if group["amsgrad"] else [],
        steps,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


def _start_states(
    parameters: list[Tensor], states: list[dict[str, Any]], names: tuple[str, ...]
) -> None:
    is_double = torch.get_default_dtype() is torch.float64
    count = torch.float64 if is_double else torch.float32
    with torch.inference_mode(False):
        for parameter, state in zip(parameters, states, strict=True):
            for name in names:
                state[name] = (
                    torch.zeros((), dtype=count, device="cpu")
                    if name == "step"
                    else torch.zeros_like(parameter)
                )
