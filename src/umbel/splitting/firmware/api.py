"""The public function that writes firmware. Heavy libraries are imported late."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from umbel.errors import InputError
from umbel.files import File, user_path
from umbel.memory import refusing_memory_errors
from umbel.splitting import options
from umbel.splitting.firmware.results import Firmware
from umbel.splitting.plan.results import SplitPlan

_RANDOM_EXAMPLES = 2000
_MAX_RANDOM_VALUES = 2 * 10**7


@refusing_memory_errors("exporting this plan")
def export_split(
    plan: SplitPlan | File,
    out: File,
    *,
    precision: str | None = None,
    data: Any = None,
    input_range: Sequence[float] | None = None,
    library: bool = False,
) -> Firmware:
    """Write C99 for each node and for the sink.

    Args:
        plan: A plan, or its file.
        out: A new or empty folder.
        precision: "float" or "int8". By default the plan's.
        data: To quantise a float model: typical inputs, as for `run_split`. Values beyond theirs
            are clamped.
        input_range: In place of `data`: the minimum and the maximum input.
        library: Write a library for Arduino and PlatformIO, with an example for each node.

    Raises:
        InputError: A file or a setting is wrong, or a node has no room for its firmware.
    """
    import numpy as np

    from umbel.splitting.firmware.export import export
    from umbel.splitting.loading import open_plan
    from umbel.splitting.models.examples import ExampleSet, check_forward_memory, load_examples
    from umbel.splitting.plan.plan import check_precision

    loaded = open_plan(plan)
    if precision is not None:
        loaded = replace(
            loaded, precision=check_precision(loaded.network, options.parse_precision(precision))
        )
    given = (data is not None) + (input_range is not None)
    if loaded.precision == "float" and given:
        raise InputError("--data and --input-range are for int8; add --precision int8")
    if loaded.network.is_int8 and given:
        raise InputError("the model has its own quantisation; leave out --data and --input-range")
    if loaded.precision == "int8" and not loaded.network.is_int8 and given != 1:
        raise InputError(
            "int8 needs to know the range of the inputs; give either --data with typical "
            "examples, or --input-range such as 0,1"
        )
    samples = None if data is None else load_examples(data, loaded.network)
    if input_range is not None:
        if len(input_range) != 2 or not -1e30 < input_range[0] < input_range[1] < 1e30:
            raise InputError("--input-range is the least input and the greatest, such as 0,1")
        low, high = input_range
        count = min(_RANDOM_EXAMPLES, _MAX_RANDOM_VALUES // sum(loaded.network.sizes) + 20)
        check_forward_memory(count, loaded.network, "--input-range")
        # Rows with every mix of low and high inputs reach further than uniform noise does.
        rng, shape = np.random.default_rng(0), (count, loaded.network.sizes[0])
        shares = np.clip(rng.uniform(-1, 2, (shape[0], 1)) + rng.uniform(-2, 2, shape), 0, 1)
        remark = "the ranges come from random inputs; with --data the results are closer"
        samples = ExampleSet(low + (high - low) * shares, remarks=(remark,))
    return export(loaded, samples, user_path(out, "--out"), is_library=library)
