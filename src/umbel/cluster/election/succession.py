"""Who claims a vacant role first. The ledger settles any race, so this is only about placement."""

import math
from collections.abc import Mapping, Sequence


def succession_rank(
    me: str, voters: Sequence[str], mean_seconds: Mapping[str, float], former: str | None
) -> int:
    """How many voters come first: those that are better placed, or else earlier listed.

    The former aggregator comes last, since it has just failed.
    """
    order = sorted(voters, key=lambda name: (name == former, mean_seconds.get(name, math.inf)))
    return order.index(me)
