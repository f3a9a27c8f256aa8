import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.splitting.cases import STORED, random_plan
from umbel.splitting.firmware.api import export_split
from umbel.splitting.plan.plan import SplitNode
from umbel.splitting.plan.summary import summarise
from umbel.splitting.search.api import plan_split


def test_names_never_become_code():
    plan = random_plan([3, 2], 1)
    name = "*/ oops(); /* $(oops)"
    named = replace(
        plan,
        nodes=(SplitNode(name=name),),
        layout=name,
        network=replace(plan.network, classes=(name, name)),
    )
    for folder, each in (("plain", plan), ("named", named)):
        files = export_split(summarise(each), folder).files
    assert "node_0.c" in files
    assert all(Path("plain", f).read_text() == Path("named", f).read_text() for f in files)


def test_firmware_ignores_the_packets_of_the_first_wire_version():
    export_split(STORED / "plan-1.json", "firmware")
    assert re.search(r"UMBEL_TAG (\w+)", Path("firmware/umbel_plan.h").read_text())[1] != "0x2115u"


def test_builds_that_differ_only_in_an_activation_have_different_tags():
    tags = set()
    for name in ("relu", "tanh"):
        export_split(summarise(random_plan([4, 3, 2], 2, activations=[name])), name)
        tags |= set(re.findall(r"UMBEL_TAG (\w+)", Path(name, "umbel_plan.h").read_text()))
    assert len(tags) == 2


@pytest.mark.parametrize(
    ("sizes", "nodes", "cause"),
    [
        ([60, 700, 60], 24, r"receives [\d,]+ runs of values, and an AVR can take 4,095"),
        ([9000, 1], 1, "touches 9,001 neurons, and an AVR can hold 8,190"),
    ],
)
def test_node_that_no_avr_can_hold_says_why_on_export_and_on_build(sizes, nodes, cause):
    plan = random_plan(sizes=sizes, nodes=nodes, packet_bytes=20)
    remark = export_split(summarise(plan), "firmware").remarks[0]
    assert re.search(cause, remark)
    target = remark.split()[0].replace(".c", ".avr.o")
    built = subprocess.run(["make", "-C", "firmware", target], capture_output=True, text=True)
    assert built.returncode != 0
    assert remark in built.stderr.splitlines()[0]


def test_a_node_that_only_an_avr_can_hold_says_why_on_export_and_on_build():
    needed = plan_split([4, 2], nodes=1).nodes[0].ram_bytes
    (remark,) = export_split(plan_split([4, 2], nodes=1, ram=needed), "firmware").remarks
    assert "on a Cortex-M needs up to 120 B more RAM" in remark
    avr, cortex = (
        subprocess.run(["make", "-C", "firmware", target], capture_output=True, text=True)
        for target in ("avr", "cortex-m0")
    )
    assert (avr.returncode, cortex.returncode) == (0, 2)
    assert remark in cortex.stderr
