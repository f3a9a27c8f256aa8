"""Clients for `fit`. Each function takes a number of examples, and returns `fit`'s arguments."""

import copy
import random
from functools import partial

import torch
from torch import nn
from torch.nn import functional as f
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

SGD = partial(torch.optim.SGD, lr=0.1)


def pairs(examples, *shape, classes=3):
    return torch.randn(examples, *shape or (7,)), torch.randint(classes, (examples,))


def split(inputs, targets):
    return list(zip(inputs.split(5), targets.split(5), strict=True))


def mlp(*middle):
    return nn.Sequential(nn.Linear(7, 33), *middle or [nn.ReLU()], nn.Linear(33, 3))


def client(model, examples, optimizer=SGD, loss=f.cross_entropy, batches=None):
    return model, batches or split(*pairs(examples)), optimizer(model.parameters()), loss


def with_layers(*makers):
    return lambda examples: client(mlp(*(make() for make in makers)), examples)


def with_optimizer(kind, **settings):
    return lambda examples: client(mlp(), examples, partial(kind, **{"lr": 0.02, **settings}))


def with_loss(loss):
    return lambda examples: client(mlp(), examples, loss=loss)


def changed(change, make=None):
    """`change` is given the model and the optimizer before the first step."""

    def make_changed(examples):
        model, batches, optimizer, loss = (make or with_layers())(examples)
        change(model, optimizer)
        return model, batches, optimizer, loss

    return make_changed


def changed_later(change, make=None):
    """The same before the third step, by the code that makes the batches."""

    def make_changing(examples):
        model, batches, optimizer, loss = (make or with_layers())(examples)

        def changing():
            yield from batches[:2]
            change(model, optimizer)
            yield from batches[2:]

        return model, changing(), optimizer, loss

    return make_changing


class Own(nn.Module):
    scale = 0.5

    def __init__(self, middle):
        super().__init__()
        self.first, self.unused, self.last = nn.Linear(7, 33), nn.Linear(1, 1), nn.Linear(33, 3)
        self.gain = nn.Parameter(torch.ones(33))
        self.register_buffer("mean", torch.zeros(()))
        self.middle = middle

    def forward(self, x):
        return self.last(self.middle(self, self.first(x.view(-1, 7))) * self.scale)


def with_forward(middle, optimizer=SGD):
    return lambda examples: client(Own(middle), examples, optimizer)


def proximal(examples):
    model = mlp()
    start = list(copy.deepcopy(model).parameters())

    def loss(outputs, targets):
        distances = ((a - b).norm(2) ** 2 for a, b in zip(model.parameters(), start, strict=True))
        return f.cross_entropy(outputs, targets) + 0.35 * sum(distances)

    return client(model, examples, loss=loss)


def freeze(model, _):
    first, *_, last = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    first.weight.requires_grad_(False)
    last.bias.requires_grad_(False)


def groups(examples):
    model = mlp()
    listed = [{"params": model[0].parameters(), "lr": 0.3, "momentum": 0.5}]
    listed.append({"params": model[2].parameters()})
    return model, split(*pairs(examples)), SGD(listed), nn.CrossEntropyLoss()


def head_only(examples):
    model = mlp()
    return model, split(*pairs(examples)), SGD(model[2].parameters()), f.cross_entropy


def tied(examples, optimizer=SGD, middle=nn.ReLU):
    square = nn.Linear(7, 7)
    model = nn.Sequential(square, middle(), square, nn.Sequential(nn.Linear(7, 3, bias=False)))
    return client(model, examples, optimizer)


def embedding(examples, **options):
    model = nn.Sequential(nn.Embedding(11, 6, **options), nn.Linear(6, 4), nn.Flatten())
    model.append(nn.Linear(12, 3))
    batches = split(torch.randint(11, (examples, 3)), torch.randint(3, (examples,)))
    return client(model, examples, batches=batches)


def regression(examples, dtype=torch.float32):
    batches = split(torch.randn(examples, 7), torch.randn(examples, 3))

    def loss(outputs, targets):
        return f.mse_loss(outputs * torch.ones(1, dtype=dtype), targets.to(dtype))

    return client(mlp(), examples, loss=loss, batches=batches)


def pictures(examples):
    model = nn.Sequential(nn.Flatten(), *mlp()).double()
    inputs, targets = pairs(examples, 1, 7)
    targets[::4] = -100  # which the loss ignores
    return client(model, examples, batches=split(inputs.double(), targets))


def loader(examples):
    examples = TensorDataset(*pairs(examples))
    shuffled = DataLoader(examples, 5, shuffle=True, generator=torch.Generator("cpu"))
    return client(mlp(nn.ReLU(), nn.Dropout(0.3)), examples, batches=shuffled)


def scheduled(examples):
    model, batches, optimizer, loss = client(mlp(), examples, partial(SGD, momentum=0.9))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=50)
    buffer = torch.empty(5, 7)

    def epochs():
        for inputs, targets in batches * 2:
            yield buffer[: len(inputs)].copy_(inputs), targets
            schedule.step()

    return model, epochs(), optimizer, loss


def warm(model, optimizer):
    model(torch.ones(1, 7)).sum().backward()
    optimizer.step()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def counting(model, x):
    model.scale += 0.25
    return x.relu() if model.scale < 1.2 else x.tanh()


def averaging(model, x):
    model.mean = model.mean / 2 + (x * x).detach().mean()
    return x / model.mean


def hooking(_, x):
    x.register_hook(lambda gradient: gradient * 3)
    return x


def learning_inputs(examples):
    model, encoder = mlp(), nn.Linear(7, 7)
    batches = ((encoder(x), y) for x, y in split(*pairs(examples)))
    return model, batches, SGD([*model.parameters(), *encoder.parameters()]), f.cross_entropy


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.last = nn.LSTM(7, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.cell(x)[0][:, -1])


class Convolutional(nn.Module):
    """As in PyTorch's and Flower's tutorials. `middle` is given the model and the first images."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 2)
        self.norm, self.last = nn.BatchNorm2d(16), nn.Linear(64, 3)
        self.middle = middle

    def forward(self, x):
        x = f.max_pool2d(self.middle(self, self.first(x)), 6)
        return self.last(f.relu(f.max_pool2d(self.second(x), 2)).view(-1, 64))


def with_images(middle=lambda _, x: f.relu(x), loss=lambda _: f.cross_entropy):
    def make(examples):
        model, batches = Convolutional(middle), split(*pairs(examples, 3, 40, 40))
        return client(model, examples, partial(SGD, lr=0.02), loss(model), batches)

    return make


def with_convolutions(*makers, channels=16, optimizer=SGD):
    def make(examples):
        first = nn.Conv2d(1, channels, 3), nn.ReLU(), nn.MaxPool2d(2)
        model = nn.Sequential(*first, *(make() for make in makers), nn.Flatten())
        model.append(nn.Linear(model(torch.zeros(1, 1, 14, 12)).shape[1], 3))
        batches = split(*pairs(examples, 1, 14, 12))
        return client(model, examples, partial(optimizer, lr=0.02), batches=batches)

    return make


def freeze_convolution(model, _):
    model[0].weight.requires_grad_(False)
    model[3].requires_grad_(False)


def keeping(model, x):
    model.kept = x.relu()
    return model.kept


def changing_a_view(model, x):
    x = x.relu() * 1
    with torch.no_grad():
        x.view(len(x), -1)[:, :500].mul_(2)
    return x


def with_penalty(model):
    return lambda y, t: f.cross_entropy(y, t) + model.kept.view(len(t), -1).square().mean()


def double_outputs(_, __, outputs):
    return outputs * 2


ADAM = with_optimizer(torch.optim.Adam, weight_decay=0.01)
MOMENTUM = with_optimizer(torch.optim.SGD, momentum=0.9, weight_decay=0.01)
CONVOLUTIONS = with_convolutions(
    partial(nn.Conv2d, 16, 18, (3, 2), stride=(1, 2), padding=2, dilation=2, groups=2),
    partial(nn.MaxPool2d, 3, 2, padding=1, ceil_mode=True),
    nn.Tanh,
    partial(nn.Conv2d, 18, 16, 1, bias=False),
)
RELU = with_forward(lambda _, x: f.relu(x))

SEQUENCES = {
    "relu": with_layers(),
    "activations": with_layers(partial(nn.ReLU, inplace=True), nn.Sigmoid, nn.Identity, nn.Tanh),
    "dropout": with_layers(nn.ReLU, partial(nn.Dropout, 0.4)),
    "momentum": MOMENTUM,
    "nesterov": with_optimizer(torch.optim.SGD, momentum=0.9, nesterov=True),
    "dampening": with_optimizer(torch.optim.SGD, momentum=0.5, dampening=0.5),
    "decay": with_optimizer(torch.optim.SGD, weight_decay=0.5),
    "maximize": with_optimizer(torch.optim.SGD, maximize=True),
    "adam": ADAM,
    "amsgrad": with_optimizer(torch.optim.Adam, amsgrad=True),
    "adamw": with_optimizer(torch.optim.AdamW, weight_decay=0.3),
    "warm adam": changed(warm, ADAM),
    "frozen": changed(freeze),
    "frozen later": changed_later(freeze, MOMENTUM),
    "thawed": changed_later(lambda m, _: m.requires_grad_(), changed(freeze, MOMENTUM)),
    "thawed adam": changed_later(lambda m, _: m.requires_grad_(), changed(freeze, ADAM)),
    "switched": changed_later(lambda m, _: m.eval(), with_layers(nn.Dropout)),
    "rebound": changed_later(lambda m, _: setattr(m[0].weight, "data", m[0].weight.data / 2)),
    "transposed": changed(lambda m, _: setattr(m[0].weight, "data", torch.rand(7, 33).T), ADAM),
    "convolutions": CONVOLUTIONS,
    "frozen convolutions": changed(freeze_convolution, CONVOLUTIONS),
    "frozen first": changed(lambda m, _: m[0].requires_grad_(False), CONVOLUTIONS),
    "narrow": with_convolutions(nn.Dropout, partial(nn.Conv2d, 3, 2, 2), nn.ReLU, channels=3),
    "channels last": changed(
        lambda m, _: m.to(memory_format=torch.channels_last),
        with_convolutions(partial(nn.Conv2d, 16, 16, 2), optimizer=partial(SGD, momentum=0.5)),
    ),
    "tied adam": partial(tied, optimizer=torch.optim.Adam),
    **{make.__name__: make for make in (groups, tied, pictures, loader, scheduled)},
}
"""These need no graph."""

CHAINS = {
    "own forward": RELU,
    "own adam": with_forward(lambda _, x: x.tanh(), partial(torch.optim.Adam, lr=0.02)),
    "own frozen": changed(freeze, RELU),
    "own dropout": with_forward(lambda _, x: f.dropout(x, 0.4)),
    "more activations": with_layers(nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.ReLU6, nn.Hardswish),
    "layer norm": with_layers(partial(nn.LayerNorm, 33), nn.ReLU),
    "batch norm": with_layers(nn.Tanh, partial(nn.BatchNorm1d, 33)),
    "embedding": partial(embedding, padding_idx=0),
    "sparse": partial(embedding, sparse=True),
    "max norm": partial(embedding, max_norm=1.0),
    "tied gelu": partial(tied, middle=nn.GELU),
    "regression": regression,
    "promoted": partial(regression, dtype=torch.float64),
    "summed": with_loss(nn.CrossEntropyLoss(reduction="sum")),
    "ignoring": with_loss(nn.CrossEntropyLoss(ignore_index=1)),
    "weighted": lambda n: with_loss(nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5])))(n),
    "gain": with_forward(lambda model, x: x * model.gain),
    "broadcast": with_forward(lambda _, x: x.mean(1, keepdim=True) * torch.arange(33.0) / 33),
    "item": with_forward(lambda _, x: x / x.max().item()),
    "counter": with_forward(counting),
    "new buffer": with_forward(averaging),
    "python's noise": with_forward(lambda _, x: x * random.random()),
    "module hook": changed(lambda m, _: m[0].register_forward_hook(double_outputs)),
    "replaced forward": changed(lambda m, _: setattr(m[1], "forward", torch.tanh)),
    "later layer": changed_later(lambda m, _: m.insert(1, nn.GELU())),
    "lazy": with_layers(partial(nn.LazyLinear, 33)),
    "images": with_images(),
    "images in place": with_images(lambda _, x: f.relu(x, inplace=True)),
    "images with norm": with_images(lambda model, x: model.norm(x.tanh()).relu()),
    "images with dropout": with_images(lambda _, x: f.dropout2d(x) / 1 if x.shape[0] else x),
    "same": with_convolutions(partial(nn.Conv2d, 16, 16, 3, padding="same")),
    "images kept": with_images(keeping),
    "images viewed": with_images(changing_a_view),
}
"""These need a graph, but not autograd's engine."""

GRAPHS = {
    "proximal": proximal,
    "head only": head_only,
    "learning inputs": learning_inputs,
    "group norm": with_layers(partial(nn.GroupNorm, 3, 33), nn.ReLU),
    "smoothing": with_loss(nn.CrossEntropyLoss(label_smoothing=0.1)),
    "residual": with_forward(lambda _, x: x + x.tanh()),
    "squared": with_forward(lambda _, x: x * x),
    "scaled product": with_forward(
        lambda m, x: torch.addmm(m.first.bias, x[:, :7], m.first.weight.T, alpha=0.5)
    ),
    "function": with_forward(lambda _, x: Reversed.apply(x)),
    "checkpoint": with_forward(lambda _, x: checkpoint(torch.tanh, x, use_reentrant=True)),
    "tensor hook": with_forward(hooking),
    "parameter hook": changed(lambda m, _: m[0].weight.register_hook(lambda g: g * 3)),
    "later parameter hook": changed_later(lambda m, _: m[0].bias.register_hook(lambda g: -g)),
    "later hook": changed_later(lambda m, _: m.register_forward_hook(double_outputs)),
    "reflected": with_convolutions(partial(nn.Conv2d, 16, 16, 3, 1, 1, padding_mode="reflect")),
    "backward hook": changed(lambda m, _: m[2].register_full_backward_hook(lambda *_: None)),
    "weight norm": changed(lambda m, _: nn.utils.parametrizations.weight_norm(m[0])),
    "recurrent": lambda n: client(Recurrent(), n, batches=split(*pairs(n, 4, 7))),
    "images with penalty": with_images(keeping, with_penalty),
}
"""For these, only the optimizer's step is replaced."""

PLAIN = {
    "rmsprop": (with_optimizer(torch.optim.RMSprop), "its optimizer is RMSprop"),
    "subclass": (with_optimizer(type("Own", (torch.optim.SGD,), {})), "its optimizer is Own"),
    "tensor rate": (with_optimizer(torch.optim.SGD, lr=torch.tensor(0.1)), "is a tensor"),
    "fused": (with_optimizer(torch.optim.Adam, fused=True), "is fused"),
    "step hook": (
        changed(
            lambda m, o: o.register_step_pre_hook(
                lambda *_: nn.utils.clip_grad_value_(m.parameters(), 0.01)
            )
        ),
        "has a hook",
    ),
    "kept gradients": (changed(lambda _, o: setattr(o, "zero_grad", lambda: None)), "was replaced"),
    "replaced step": (changed(lambda _, o: setattr(o, "step", lambda: None)), "was replaced"),
}
"""With the reason why they take the plain loop."""


def seeded(make, examples=24):
    torch.manual_seed(examples)
    random.seed(examples)
    return make(examples)


def usual_loop(model, batches, optimizer, loss):
    losses = []
    for inputs, targets in batches:
        optimizer.zero_grad()
        losses.append(loss(model(inputs), targets))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def outcome(train, arguments):
    """All that training leaves: the losses, the states, and where the random sources stand."""
    model, _, optimizer, _ = arguments
    losses = train(*arguments)
    states = model.state_dict(), optimizer.state_dict()["state"], getattr(model, "scale", 0)
    return losses, *states, torch.rand(1), random.random()
