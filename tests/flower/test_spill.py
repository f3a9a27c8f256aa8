import copy
import os
import pickle
from pathlib import Path

import numpy as np
import psutil
import pytest
from flwr.app import Array, ArrayRecord, RecordDict

from umbel.flower.spill import Spill, install_spilled_arrays, is_spilled, real_disk


@pytest.fixture
def spilled(tmp_path):
    install_spilled_arrays()
    spill = Spill(tmp_path)

    def spilled(fill):
        content = RecordDict({"arrays": ArrayRecord([np.full(1000, float(fill))])})
        spill.take(content)
        assert is_spilled(content["arrays"]["0"])
        return content["arrays"]["0"]

    yield spilled
    del Array.__getattr__, Array.__getstate__


def spill_bytes(directory):
    fds = Path("/proc/self/fd").iterdir()
    (file,) = (fd for fd in fds if str(fd.resolve()).startswith(f"{directory}/"))
    return file.stat().st_size


def test_spilled_array_behaves_as_one_in_memory(spilled):
    array, plain = spilled(3), Array(np.full(1000, 3.0))
    copies = copy.copy(array), copy.deepcopy(array), pickle.loads(pickle.dumps(array))
    assert all(other == plain for other in (array, *copies))
    assert array.numpy().sum() == 3000
    assert array.object_id == plain.object_id
    array.data = b"new"
    assert (array.data, is_spilled(array)) == (b"new", False)


def test_space_is_used_again_while_a_reply_that_is_kept_stays_whole(spilled, tmp_path):
    kept = spilled(7)
    for fill in range(50):
        assert spilled(fill).numpy()[0] == fill
    assert kept.numpy()[0] == 7
    assert spill_bytes(tmp_path) == 2 * len(kept.data)
    assert not list(tmp_path.iterdir())


def test_tmpfs_is_never_spilled_to(tmp_path):
    mounts = psutil.disk_partitions(all=True)
    memory = [m.mountpoint for m in mounts if m.fstype == "tmpfs" and os.access(m.mountpoint, 2)]
    if not memory:
        pytest.skip("needs a tmpfs")
    assert real_disk(Path(memory[0])) != Path(memory[0])
