from contextlib import closing

import numpy as np
import psutil
import pytest

from tests.splitting.cases import random_plan
from tests.splitting.runtime.cases import examples_for
from umbel.errors import RunError
from umbel.splitting.models.activations import ACTIVATIONS
from umbel.splitting.plan.summary import summarise
from umbel.splitting.runtime.api import run_split
from umbel.splitting.runtime.mote_config import RoundCommand, RoundKind
from umbel.splitting.runtime.runner import start_motes


@pytest.mark.parametrize("loss", [0, 0.15])
def test_processes_over_udp_train_and_infer_like_the_whole_network(loss):
    plan = random_plan(
        [12, 7, 5, 3], 3, senses=True, owners=bool(loss), activations=list(ACTIVATIONS)[1:]
    )
    examples = examples_for(plan, 3)
    children = psutil.Process().children()
    data = examples.inputs, examples.targets
    run = run_split(summarise(plan), data, epochs=1, rate=0.1, loss=loss)
    assert psutil.Process().children() == children
    assert run.largest_error < 1e-5 < np.abs(run.outputs - plan.network(examples.inputs)).max()
    for mote, node in zip((*run.motes, run.sink), (*run.plan.nodes, run.plan.sink), strict=True):
        assert (mote.rx, mote.tx) == (6 * node.rx, 6 * node.tx)
    assert not loss or sum(mote.resent_packets for mote in run.motes)


def test_a_mote_that_dies_is_named():
    plan = random_plan([4, 3, 2], 2)
    with closing(start_motes(plan, examples_for(plan), "udp", 0, 0)) as radio:
        radio.run_round(RoundCommand(RoundKind.DISCOVER))
        radio.processes[1].kill()
        with pytest.raises(RunError, match="node-1 ended with status -9"):
            radio.run_round(RoundCommand(RoundKind.INFER))


def test_motes_end_when_their_parent_is_gone():
    plan = random_plan([4, 2], 1)
    with closing(start_motes(plan, examples_for(plan), "udp", 0, 0)) as radio:
        radio.processes[0].stdin.close()
        assert radio.processes[0].wait() == 0
