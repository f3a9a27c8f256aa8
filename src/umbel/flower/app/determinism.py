"""Makes one seed give the same bits on a GPU, as far as PyTorch can."""

import os
from functools import cache
from pathlib import Path
from types import ModuleType

# NVIDIA's on Linux and on WSL, and AMD's. Asking a driver would make a later fork unsafe.
GPU_DEVICE_FILES = [Path("/dev/nvidiactl"), Path("/dev/dxg"), Path("/dev/kfd")]


@cache
def prefer_deterministic_algorithms(torch: ModuleType) -> None:
    """Call this before the app's code has used PyTorch, so that the app's own settings win.

    An operation with no deterministic form still runs, and PyTorch warns of it. cuDNN's benchmark,
    which picks kernels by the clock, is off unless the app turns it on.
    """
    if not any(path.exists() for path in GPU_DEVICE_FILES):
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # `use_deterministic_algorithms` would do these two, but takes seconds to import the compiler.
    os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
    torch.set_deterministic_debug_mode("warn")
    # That mode also fills each new tensor with NaN, which only costs a correct program time.
    torch.utils.deterministic.fill_uninitialized_memory = False
