"""The public functions that run motes. Heavy libraries are imported late."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from umbel.errors import InputError
from umbel.files import File
from umbel.memory import refusing_memory_errors
from umbel.splitting import options
from umbel.splitting.plan.results import SplitPlan
from umbel.splitting.runtime.results import FireAlarm, SplitRun
from umbel.units import parse_choice, parse_share, whole_number

_RADIOS = ("udp", "memory")
_RANDOM_EXAMPLES = 10


@refusing_memory_errors("running these examples")
def run_split(
    plan: SplitPlan | File,
    data: Any = None,
    *,
    classes: Sequence[object] | None = None,
    examples: int | None = None,
    epochs: int = 0,
    rate: float = 0.01,
    radio: str = "udp",
    loss: float | str = 0,
    seed: int = 0,
    on_epoch: Callable[[int, float], None] | None = None,
) -> SplitRun:
    """Carry out a plan on motes that know only their own weights.

    Args:
        plan: A plan, or its file.
        data: Examples: a file, a `DataFile`, an array of inputs, or a pair of inputs and labels.
            By default, random inputs. A quantised model takes an int8 array as its own values.
        classes: The label that each output stands for, if the model does not name them.
        examples: Use only this many examples, from the start.
        epochs: First train for this many epochs, by backpropagation on one example at a time.
        rate: The learning rate. An epoch that would raise the loss runs at a lower one.
        radio: "udp" for a process for each mote, or "memory" for all in this one.
        loss: The share of the packets that each mote misses.
        seed: For random inputs, the order of training, and packet loss.
        on_epoch: Is called with each epoch's number and mean loss.

    Raises:
        InputError: A file or a setting is wrong.
        RunError: Too many packets were lost, a mote died, or training diverged.
    """
    import numpy as np

    from umbel.splitting.loading import open_plan
    from umbel.splitting.models.examples import load_examples, random_examples
    from umbel.splitting.models.labels import with_classes
    from umbel.splitting.plan.plan import GraphPlan
    from umbel.splitting.runtime.runner import run_dense, run_graph, start_motes

    epochs, rate = whole_number(epochs, "--epochs", 0), options.parse_non_negative(rate, "--rate")
    count = None if examples is None else whole_number(examples, "--examples", maximum=100_000)
    kind, share = parse_choice(radio, "--radio", _RADIOS), parse_share(loss, "--loss")
    loaded, rng = open_plan(plan), np.random.default_rng(options.parse_seed(seed))
    if epochs and isinstance(loaded, GraphPlan):
        raise InputError("--epochs trains only dense networks in floats; leave it out")
    network: Any = with_classes(loaded.network, classes)
    loaded = replace(loaded, network=network)
    if data is not None:
        given = load_examples(data, loaded.network, needs_labels=epochs > 0, count=count)
    elif epochs:
        raise InputError("--epochs needs examples with labels; give --data")
    else:
        given = random_examples(loaded.network, count or _RANDOM_EXAMPLES, rng)
    connect = partial(start_motes, kind=kind, loss=share, seed=seed)
    if isinstance(loaded, GraphPlan):
        return run_graph(loaded, given, connect(loaded, given))
    return run_dense(loaded, given, connect, epochs=epochs, rate=rate, seed=seed, on_epoch=on_epoch)


def split_demo(*, radio: str = "udp", loss: float | str = 0) -> tuple[FireAlarm, FireAlarm]:
    """Run the paper's fire alarm with one brain, and then with two.

    The arguments are those of `run_split`.

    Raises:
        InputError: A setting is wrong.
        RunError: Too many packets were lost, or a mote died.
    """
    from umbel.splitting.runtime.fire_alarm import fire_alarm

    kind, share = parse_choice(radio, "--radio", _RADIOS), parse_share(loss, "--loss")
    return fire_alarm(1, kind, share), fire_alarm(2, kind, share)
