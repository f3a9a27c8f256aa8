import numpy as np
from hypothesis import given

from tests.splitting.cases import plans
from tests.splitting.runtime.cases import examples_for
from umbel.splitting.runtime.sharding import configure_motes


@given(plans())
def test_a_mote_is_told_only_its_own_weights_and_readings(plan):
    examples = examples_for(plan)
    for config in configure_motes(plan, examples):
        for shard, holders in zip(config.shards, plan.placement.assignment, strict=True):
            assert np.count_nonzero(shard.weights) == (holders == config.number).sum()
        sensor = -1 if config.number == config.sink else config.number
        assert np.array_equal(config.readings, examples.inputs[:, plan.placement.sensors == sensor])
