"""Makes one seed give the same bits on a GPU, as far as PyTorch can."""

import os
from functools import cache
from pathlib import Path
from types import ModuleType

# The device files of NVIDIA on Linux, of WSL and of AMD. They show that there is a GPU without
# calling a driver, which would make a later fork unsafe.
GPU_DEVICE_FILES = [Path("/dev/nvidiactl"), Path("/dev/dxg"), Path("/dev/kfd")]


@cache
def prefer_deterministic_algorithms(torch: ModuleType) -> None:
    """On a machine with a GPU, make PyTorch choose deterministic algorithms.

    Call this before the app's code has used PyTorch, so that the app's own settings win. An
    operation with no deterministic form still runs, and PyTorch warns of it. cuDNN's benchmark,
    which picks kernels by timing them, stays off unless the app turns it on.
    """
    if not any(path.exists() for path in GPU_DEVICE_FILES):
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # `use_deterministic_algorithms` would do these two, but takes seconds to import the compiler.
    os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
    torch.set_deterministic_debug_mode("warn")
    # That mode also fills each new tensor with NaN, which only costs a correct program time.
    torch.utils.deterministic.fill_uninitialized_memory = False
