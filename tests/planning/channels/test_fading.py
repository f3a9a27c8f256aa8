import math

import pytest
from scipy.integrate import quad

from umbel.planning.channels.fading import capacity


@pytest.mark.parametrize("snr", [1e-7, 1 / 710, 1 / 501, 1 / 499, 1, 1e6])
def test_capacity_is_the_mean_rate_even_where_its_factors_overflow(snr):
    def integrand(log_fade):
        fade = math.exp(log_fade)
        return math.log1p(snr * fade) * fade * math.exp(-fade)

    mean, _ = quad(integrand, -40, 5, epsabs=0, limit=200)
    assert capacity(snr) == pytest.approx(mean / math.log(2), rel=1e-8)
