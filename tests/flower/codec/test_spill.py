import copy
import os
import pickle
from pathlib import Path

import numpy as np
import psutil
import pytest
from flwr.app import Array

from umbel.flower.codec.spill import SpillFile, append, array_of, is_spilled, real_disk
from umbel.flower.patches.spilled_arrays import patch_spilled_arrays


@pytest.fixture
def file(tmp_path):
    patch_spilled_arrays()
    yield SpillFile(tmp_path)
    del Array.__getattr__, Array.__getstate__


def spilled(file, fill):
    plain = Array(np.full(1000, float(fill)))
    (extent,) = file.redeem(append(file.fd, [plain.data]))
    return array_of(plain.dtype, plain.shape, plain.stype, extent)


def test_spilled_array_behaves_as_one_in_memory(file):
    array, plain = spilled(file, 3), Array(np.full(1000, 3.0))
    assert is_spilled(array)
    copies = copy.copy(array), copy.deepcopy(array), pickle.loads(pickle.dumps(array))
    assert all(other == plain for other in (array, *copies))
    assert array.numpy().sum() == 3000
    assert array.object_id == plain.object_id
    array.data = b"new"
    assert (array.data, is_spilled(array)) == (b"new", False)


def test_space_is_given_back_while_a_reply_that_is_kept_stays_whole(file, tmp_path):
    kept = spilled(file, 7)
    for fill in range(50):
        assert spilled(file, fill).numpy()[0] == fill
        file.rewind_if_unused()
    assert set(kept.numpy()) == {7}
    assert os.fstat(file.fd).st_blocks * 512 < 3 * len(kept.data)
    assert not list(tmp_path.iterdir())
    del kept
    file.rewind_if_unused()
    assert append(file.fd, [bytes(2000)]).start == 0


def test_tmpfs_is_never_spilled_to(tmp_path):
    mounts = psutil.disk_partitions(all=True)
    memory = [m.mountpoint for m in mounts if m.fstype == "tmpfs" and os.access(m.mountpoint, 2)]
    if not memory:
        pytest.skip("needs a tmpfs")
    assert real_disk(Path(memory[0])) != Path(memory[0])
