import numpy as np
import pytest

from umbel.planning.channels import unequal_snr


def test_unequal_radios_take_the_time_that_drawn_fades_take():
    snrs, rng = np.array([0.5, 4, 300]), np.random.default_rng(0)
    upload, band = unequal_snr.upload("retransmit", 1, snrs)
    for transfer, loads in ((upload, 1 / band), (unequal_snr.multicast("retransmit", 1, snrs), 1)):
        attempt = transfer.seconds[0]
        is_through = np.log2(1 + rng.exponential(snrs, (40, 30_000, 3))) >= loads / attempt
        drawn = attempt * (is_through.argmax(axis=0).max(axis=1) + 1)
        assert drawn.mean() == pytest.approx(transfer.mean, rel=0.01)
