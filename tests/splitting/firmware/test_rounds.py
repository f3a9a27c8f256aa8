"""No number that the sink gives a round may bring back the outputs of an earlier one."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.firmware.targets import call
from tests.splitting.cases import random_plan
from tests.splitting.models.tflite_models import residual
from umbel.splitting.firmware.api import export_split
from umbel.splitting.loading import open_plan
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.api import plan_split

WRAPPED = "".join(f"d {number} " for number in range(2, 2**16 + 1))


@pytest.fixture(scope="module", params=["dense", "graph"])
def pair(request, tmp_path_factory):
    """The program of rounds.c, and the network that it runs."""
    plan, folder = summarise(random_plan([3, 4, 2], 1)), tmp_path_factory.mktemp("rounds")
    if request.param == "graph":
        plan = plan_split(residual("float32", folder.parent / "rounds.tflite"), nodes=1)
    export_split(plan, folder)
    for name in ("infer_before_restart", "infer_after_restart"):
        call("cc", f"-Dumbel_infer={name}", "-c", "sink.c", "-o", f"{name}.o", cwd=folder)
    sources = Path(__file__).with_name("rounds.c"), "node_0.c", *folder.glob("*.o")
    call("cc", "-I.", *sources, "-lm", "-o", "pair", cwd=folder)
    return folder / "pair", open_plan(plan).network


@pytest.mark.parametrize(
    "script",
    [
        "i 1 0.5 r i 1 -2",
        "i 1 0.5 i 1 -2",
        "i 7 3 i 8 0.5 r i 7 1 i 8 -2",
        "i 65535 0.5 i 0 -2",
        f"i 1 0.5 {WRAPPED} i 1 -2",
    ],
    ids=["restart", "same-number", "restart-below", "wrap", "away-for-a-whole-wrap"],
)
def test_the_last_inference_gives_its_own_outputs(pair, script):
    program, network = pair
    stale, right = network.scores(np.outer([0.5, -2], np.ones(network.sizes[0])))[:, 0]
    assert abs(stale - right) > 0.01
    assert float(call(program, input=script).stdout.split()[-1]) == pytest.approx(right, abs=1e-5)


def test_an_application_in_cpp_links_with_a_node(pair):
    folder = pair[0].parent
    (folder / "app.cpp").write_text(
        '#include "umbel_convert.h"\n'
        "void umbel_radio_send(const uint8_t *, uint8_t) {}\n"
        "uint8_t umbel_radio_receive(uint8_t *) { return 0; }\n"
        "int main() { umbel_value value = umbel_encode(0, 1); umbel_poll(&value); }\n"
    )
    call("cc", "-c", "node_0.c", "-o", "node.obj", cwd=folder)
    assert call("c++", "-Wall", "-pedantic", "app.cpp", "node.obj", cwd=folder).stderr == ""
