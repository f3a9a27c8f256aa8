import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import umbel
from tests.apps import Recorder
from umbel.cluster.demo.local_cluster import free_ports


def copy_of(name, tmp_path):
    """A stored folder that may be changed, and its node, which listens on a free port."""
    stored = shutil.copytree(Path(__file__).with_name("stored") / name, tmp_path / "stored")
    node = stored / "cluster" / "a"
    with (node / "node.toml").open("a") as settings:
        settings.write(f'listen = "127.0.0.1:{next(free_ports())}"\n')
    return stored, node


def test_run_that_the_release_was_killed_in_goes_on_to_the_releases_own_weights(tmp_path):
    stored, node = copy_of("e02a0e4", tmp_path)
    assert load_file(umbel.pull_weights(node, "early.safetensors").path)["w"].tolist() == [12, 3]
    weights = umbel.run_node(node, stored / "app")
    assert load_file(weights.path)["w"].tolist() == [1234, 10]
    assert (weights.round, weights.weights_sha256[:16]) == (5, "8c1b85d34e402cb6")


@pytest.mark.parametrize("flags", [{}, {"seed": 0, "select": "utility"}], ids=["new", "its own"])
def test_cluster_of_format_1_opens_and_goes_on_with_the_new_defaults_or_its_own(tmp_path, flags):
    (stored, node), heard = copy_of("format-1", tmp_path), Recorder()
    assert umbel.cluster_status(node).round == 2
    assert load_file(umbel.pull_weights(node, "second.safetensors").path)["w"] == [12]
    with pytest.raises(umbel.InputError, match="--seed is 1 here and 0 in the rounds so far"):
        umbel.run_node(node, stored / "app", seed=1)
    weights = umbel.run_node(node, stored / "app", observer=heard, **flags)
    assert load_file(weights.path)["w"] == [1234]
    assert umbel.run_node(node, stored / "app", **flags) == weights
    assert "a aggregates (epoch 2)" in heard.notices
    assert umbel.add_node(stored / "cluster", "b").node.partition == 1
