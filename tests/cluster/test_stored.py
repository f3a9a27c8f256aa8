import shutil
from pathlib import Path

from safetensors.numpy import load_file

import umbel
from tests.apps import Recorder
from umbel.cluster.demo.local import free_ports


def test_cluster_of_format_1_opens_and_goes_on(tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("stored") / "format-1", tmp_path / "stored")
    node, heard = stored / "cluster" / "a", Recorder()
    with (node / "node.toml").open("a") as settings:
        settings.write(f'listen = "127.0.0.1:{next(free_ports())}"\n')
    assert umbel.cluster_status(node).round == 2
    assert load_file(umbel.pull_weights(node, "second.safetensors").path)["w"] == [12]
    assert load_file(umbel.run_node(node, stored / "app", observer=heard).path)["w"] == [1234]
    assert "a aggregates (epoch 2)" in heard.notices
    assert umbel.add_node(stored / "cluster", "b").node.partition == 1
