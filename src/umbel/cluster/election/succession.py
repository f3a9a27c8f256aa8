"""The order in which voters try for a vacant role.

The key-value store settles any race, so this order only decides how well placed the next leader is.
"""

import math
from collections.abc import Mapping, Sequence


def succession_rank(
    me: str, voters: Sequence[str], mean_seconds: Mapping[str, float], former: str | None
) -> int:
    """How many voters come before `me`: those with a lower mean latency, or else listed earlier.

    The former leader comes last, since it has just failed.
    """
    order = sorted(voters, key=lambda name: (name == former, mean_seconds.get(name, math.inf)))
    return order.index(me)
