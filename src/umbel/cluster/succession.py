"""Who claims a vacant role first. The ledger settles any race, so this is only about placement."""

import math
from collections.abc import Mapping, Sequence

STEP_SECONDS = 1.0


def head_start_of_others(
    me: str, able: Sequence[str], mean_seconds: Mapping[str, float], former: str | None
) -> float:
    """How long a voter leaves the role to those that are better placed, or else earlier listed.

    The former aggregator comes last, since it has just failed.
    """
    order = sorted(able, key=lambda name: (name == former, mean_seconds.get(name, math.inf)))
    return STEP_SECONDS * order.index(me)
