import numpy as np
import pytest

from umbel.planning.channels.fading import LinkLoad
from umbel.planning.channels.retransmit import RetransmitChannel


@pytest.mark.parametrize("snr", [1e-3, 10, 1e6])
@pytest.mark.parametrize("devices", [1, 7, 3000])
def test_retransmit_finds_the_best_of_all_rates(snr, devices):
    rates = np.log2(1 + snr * np.geomspace(1e-7, 1.5, 4000))
    failures = 1 - np.exp(-(2**rates - 1) / snr)
    attempts = (1 - (1 - failures[:, None] ** np.arange(150)) ** devices).sum(axis=1)
    mean = RetransmitChannel().transfer(LinkLoad(1, snr, devices)).mean
    assert mean == pytest.approx((attempts / rates).min(), rel=1e-5)
