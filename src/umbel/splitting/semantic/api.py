"""The public function for semantic splits. Heavy libraries are imported late."""

from collections.abc import Iterable, Sequence
from typing import Any

from umbel.errors import InputError
from umbel.memory import refusing_memory_errors
from umbel.splitting import options
from umbel.splitting.options import Sensors
from umbel.splitting.semantic.results import SemanticSplit
from umbel.units import parse_choice, parse_share, whole_number


@refusing_memory_errors("a study of these examples")
def semantic_split(
    model: Any,
    data: Any,
    *,
    sensors: Sensors,
    classes: Sequence[object] | None = None,
    method: str | None = None,
    values: int | Iterable[int] | None = None,
    sparsity: float | str | Iterable[float | str] = (0.5, 0.75, 0.9),
    test: Any = None,
    held_out: float | str = 0.25,
    width: int = 16,
    steps: int = 6000,
    seed: int = 0,
) -> SemanticSplit:
    """Change a network so that its sensors send less, and measure what that costs in accuracy.

    Args:
        model: A trained network, as for `plan_split`.
        data: Examples: a file, a `DataFile`, an array of inputs, or a pair of inputs and labels.
        sensors: Who senses which inputs, as for `plan_split`. Every input needs a sensor.
        classes: The label that each output stands for, if the model does not name them.
        method: "prune", "collapse", "low-rank" or "distil". By default all that apply.
        values: For "low-rank" and "distil": how many values all sensors together may send. By
            default one, two and four times the number of sensors.
        sparsity: For "prune": the shares of the weights to remove.
        test: Examples to evaluate on, which the model has not been trained on.
        held_out: Without `test`, the share of `data` to evaluate on.
        width: For "distil": the hidden neurons at each sensor.
        steps: For "distil": the number of batches to train on.
        seed: For the choice of examples, and for training.

    Raises:
        InputError: A file or a setting is wrong.
    """
    import numpy as np

    from umbel.splitting.loading import load_network
    from umbel.splitting.models.examples import load_examples
    from umbel.splitting.models.labels import with_classes
    from umbel.splitting.models.network import DenseNetwork
    from umbel.splitting.plan.sensors import standalone_sensors
    from umbel.splitting.semantic.linear import is_linear
    from umbel.splitting.semantic.study import METHODS, SemanticStudy

    network, remarks = load_network(model, options.parse_seed(seed))
    if not isinstance(network := with_classes(network, classes), DenseNetwork):
        raise InputError("umbel split semantic changes only dense networks in floats")
    sensor_of, names = standalone_sensors(sensors, network.sizes[0])
    methods = [each for each in METHODS if each != "collapse" or is_linear(network)]
    if method is not None:
        methods = [parse_choice(method, "--method", METHODS, distill="distil")]
    if values is not None and method is not None and methods[0] in ("prune", "collapse"):
        raise InputError(f"--values has no use with --method {methods[0]}; leave it out")
    if values is None:
        values = [min(len(names) * factor, len(sensor_of)) for factor in (1, 2, 4)]
    shares = [sparsity] if isinstance(sparsity, float | int | str) else sparsity
    fitted = load_examples(data, network)
    remarks += fitted.remarks
    if test is None:
        rows = np.random.default_rng(seed).permutation(len(fitted))
        count = round(parse_share(held_out, "--held-out") * len(rows))
        evaluated, fitted = fitted.take(rows[:count]), fitted.take(rows[count:])
        remarks.append("if the model was trained on the held-out examples, give others with --test")
    else:
        evaluated = load_examples(test, network)
        remarks += evaluated.remarks
    if len(fitted) < 2 or not len(evaluated):
        raise InputError(
            f"that leaves {len(fitted)} examples to fit and {len(evaluated)} to judge on; "
            "give more, or change --held-out"
        )
    study = SemanticStudy(
        network=network,
        sensors=sensor_of,
        names=names,
        fitted=fitted,
        held_out=evaluated,
        values=options.parse_counts(values, "--values", len(sensor_of)),
        sparsities=[parse_share(share, "--sparsity") for share in shares],
        width=whole_number(width, "--width", maximum=1000),
        steps=whole_number(steps, "--steps"),
        seed=seed,
    )
    return SemanticSplit(
        whole=study.whole(),
        points=tuple(point for each in methods for point in study.points(each)),
        held_out=len(evaluated),
        remarks=tuple(remarks),
    )
