"""Checkpoints that are damaged or lost."""

import pytest

from tests.cluster.lab import stateful_app


def test_damaged_checkpoint_is_fetched_again(make_app, make_lab):
    lab = make_lab(stateful_app(make_app, needs=3), rounds=5)
    lab.allow(3)
    lab.start_nodes()
    lab.wait_until(lambda: all(lab.holds(name, 3) for name in "abc"))
    originals = {name: lab.damage(name) for name in "bc"}
    lab.kill("a")
    lab.wait_for_line("b", "waiting for an intact copy of round 3")
    lab.start_nodes("a")
    lab.wait_until(
        lambda: all(p.exists() and p.read_bytes() == b for p, b in [originals[lab.aggregator]])
    )
    assert "is damaged, and is fetched again" in lab.output_of(lab.aggregator)
    assert lab.finish() == lab.simulated()


@pytest.mark.parametrize(
    ("lost", "status", "said"),
    [
        ("_ledger.sqlite*", 2, "the ledger no longer has it"),
        ("a/runs/*/check*/*", 1, "a new --run"),
    ],
)
def test_run_that_is_lost_is_not_silently_begun_again(make_app, make_lab, lost, status, said):
    lab = make_lab(stateful_app(make_app, needs=1), "a")
    lab.allow(2)
    lab.start_nodes()
    lab.wait_until(lambda: lab.holds("a", 2))
    lab.kill("a")
    for file in lab.directory.glob(lost):
        file.write_bytes(b"")
    lab.start_nodes()
    assert lab.wait_for_exit() == {"a": status}
    assert said in lab.output_of("a")
