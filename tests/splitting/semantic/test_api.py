import numpy as np
import pytest

from tests.splitting.cases import random_plan
from umbel.errors import InputError
from umbel.splitting.plan.summary import summarise
from umbel.splitting.semantic.api import semantic_split

INPUTS = np.random.default_rng(0).normal(size=(200, 12))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "collapse"}, "uses tanh"),
        ({"sensors": {0: "0-9"}}, "leaves out input 10, 11"),
        ({"sensors": "2x2"}, "no square image"),
        ({"values": 13}, "from 1 to 12"),
        ({"held_out": 0}, "0 to judge on"),
        ({"test": INPUTS[:, :5]}, "5 inputs, and the network takes 12"),
        ({"test": INPUTS * np.inf}, "not finite"),
    ],
)
def test_a_wrong_setting_is_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        semantic_split(summarise(random_plan([12, 4, 2], 1)), INPUTS, **{"sensors": 2} | settings)
