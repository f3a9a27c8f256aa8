import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import umbel
from tests.apps import Recorder
from umbel.cluster.demo.local_cluster import free_ports


@pytest.mark.parametrize("flags", [{}, {"seed": 0, "select": "utility"}], ids=["new", "its own"])
def test_cluster_of_format_1_opens_and_goes_on_with_the_new_defaults_or_its_own(tmp_path, flags):
    stored = shutil.copytree(Path(__file__).with_name("stored") / "format-1", tmp_path / "stored")
    node, heard = stored / "cluster" / "a", Recorder()
    with (node / "node.toml").open("a") as settings:
        settings.write(f'listen = "127.0.0.1:{next(free_ports())}"\n')
    assert umbel.cluster_status(node).round == 2
    assert load_file(umbel.pull_weights(node, "second.safetensors").path)["w"] == [12]
    with pytest.raises(umbel.InputError, match="--seed is 1 here and 0 in the rounds so far"):
        umbel.run_node(node, stored / "app", seed=1)
    weights = umbel.run_node(node, stored / "app", observer=heard, **flags)
    assert load_file(weights.path)["w"] == [1234]
    assert umbel.run_node(node, stored / "app", **flags) == weights
    assert "a aggregates (epoch 2)" in heard.notices
    assert umbel.add_node(stored / "cluster", "b").node.partition == 1
