"""A node whose Flower is untested, or not that of the others or of the rounds so far."""

import pytest

from tests.cluster.lab import stateful_app
from tests.other_flower import other_flower
from umbel.flower.patches.versions import format_minor, installed

OURS = format_minor(installed())


def start_on(path, lab, name, *flags):
    lab.start(name, *lab.arguments, *flags, prefix=["env", f"PYTHONPATH={path}"])


def test_node_says_what_its_newer_flower_lacks(make_app, make_pair):
    lab = make_pair(make_app())
    start_on(other_flower("1.99.0", {"server/server.py": "del fit_clients"}), lab, "b")
    assert lab.wait_for_exit("b") == {"b": 2}
    assert "umbel|   flwr.server.server.fit_clients is missing\n" in lab.output_of("b")


def test_node_with_another_minor_version_is_turned_away_and_a_patch_release_is_not(
    make_app, make_pair
):
    lab = make_pair(make_app())
    lab.start_nodes("a")
    start_on(other_flower("1.99.0"), lab, "b")
    assert lab.wait_for_exit("b") == {"b": 2}
    assert f"Flower is 1.99 here and {OURS} on a" in lab.output_of("b")
    start_on(other_flower(f"{OURS}.77"), lab, "b")
    assert lab.finish() == lab.simulated()


@pytest.mark.fresh_processes
def test_run_goes_on_under_another_minor_version_only_with_retry(make_app, make_lab):
    lab = make_lab(stateful_app(make_app, needs=1), "a")
    lab.allow(1)
    lab.start_nodes()
    lab.run_to(1)
    lab.kill("a")
    start_on(newer := other_flower("1.99.0"), lab, "a")
    assert lab.wait_for_exit("a") == {"a": 2}
    assert f"Flower is 1.99 here and {OURS} in the rounds so far" in lab.output_of("a")
    start_on(newer, lab, "a", "--retry")
    assert lab.finish() == lab.simulated()
