"""A notebook's cells, in a real Jupyter kernel."""

import sys

import psutil
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from tests.apps import events
from tests.simulation.test_objects import APPS

SIMULATE = "umbel.simulate(server_app=server, client_app=client, clients=3{})"


class Notebook:
    def __init__(self, manager, client):
        self.manager, self._client = manager, client

    def run(self, code, on_output=lambda output: None):
        """Run a cell, and return its outputs as pairs of their type and their text."""
        outputs = []

        def keep(message):
            content = message["content"]
            data = content.get("data", {})
            text = data.get("text/html") or data.get("text/plain") or content.get("text")
            outputs.append((message["msg_type"], text or content.get("ename", "")))
            on_output(outputs[-1][1])

        self._client.execute_interactive(code, output_hook=keep, timeout=200)
        return outputs


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    manager = KernelManager()
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=command, language="python")
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=200)
        yield Notebook(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_cells_show_progress_and_results_and_can_be_changed_and_interrupted(notebook):
    notebook.run(f"import umbel\n{APPS}")
    outputs = notebook.run(SIMULATE.format(""))
    updates = [text for kind, text in outputs if kind == "update_display_data"]
    assert any("<progress value=" in text and "round 1 of 3" in text for text in updates)
    assert updates[-1] == "<div>Finished after round 3.</div>"
    result = dict(outputs)["execute_result"]
    assert (result.count("<svg"), result.count("<tr>"), "train loss" in result) == (1, 4, True)
    assert dict(notebook.run("seen"))["execute_result"] == "[1, 2, 3]"

    notebook.run("""
class WithMomentum(FedAvg):
    def configure_train(self, number, *arguments):
        if number == 3:
            print("waiting")
            __import__("threading").Event().wait()
        return super().configure_train(number, *arguments)
""")

    def interrupt(text):
        if "waiting" in text:
            notebook.manager.interrupt_kernel()

    outputs = notebook.run(SIMULATE.format(", out='stopped'"), interrupt)
    assert dict(outputs)["error"] == "KeyboardInterrupt"
    assert "Interrupted after round 2." in dict(outputs)["update_display_data"]
    assert events("stopped", "end")[-1]["status"] == "interrupted"
    assert psutil.Process(notebook.manager.provisioner.pid).children(recursive=True) == []

    notebook.run("def WithMomentum(*_):\n    return 1 / 0  # in a cell")
    code = f"try: {SIMULATE.format('')}\nexcept umbel.RunError as error: print(error)"
    assert "return 1 / 0  # in a cell" in dict(notebook.run(code))["stream"]
