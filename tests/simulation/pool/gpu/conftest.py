import json

import pytest

from tests.gpus import MB, STAND_INS, gpu_environment


@pytest.fixture
def install_gpus(tmp_path, monkeypatch):
    """Gives the test stand-ins for GPUs, and returns what reads their peaks in MB."""

    def install_gpus(*gpus):
        path = tmp_path / "gpus.json"
        for name, value in gpu_environment(path, gpus).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.syspath_prepend(STAND_INS)
        return lambda: [gpu["peak"] / MB for gpu in json.loads(path.read_text())]

    return install_gpus
