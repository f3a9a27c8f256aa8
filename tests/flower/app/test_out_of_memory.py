import mmap
from pathlib import Path

import numpy as np
import pytest

from umbel.flower.app.out_of_memory import out_of_memory

HERE = Path(__file__).parent
TOO_MUCH = 1 << 60


class ResourceExhaustedError(Exception):
    pass


def caught(work):
    try:
        work()
    except Exception as error:
        return error
    raise AssertionError("it did not fail")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA driver error: out of memory"),
        RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"),
        RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate`"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
        ResourceExhaustedError("in Dense.call().\n\n{{GPU:0}} failed to allocate memory [Op:Cast]"),
    ],
    ids=str,
)
def test_each_librarys_wording_for_a_lack_of_vram_is_known(error):
    assert out_of_memory(error, HERE) == ("vram", True)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        ValueError("failed to allocate memory slots among the experts"),
        FileNotFoundError(2, "No such file or directory"),
    ],
    ids=str,
)
def test_other_errors_are_no_lack_of_memory(error):
    assert out_of_memory(error, HERE) is None


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: bytearray(TOO_MUCH),
        lambda: np.empty(TOO_MUCH, np.uint8),
        lambda: mmap.mmap(-1, TOO_MUCH),
        lambda: __import__("torch").empty(TOO_MUCH // 4),
    ],
    ids=["python", "numpy", "mmap", "torch"],
)
def test_refused_allocation_is_real_even_when_the_app_wraps_it(allocate):
    def wrap():
        try:
            allocate()
        except Exception:
            raise MemoryError("training failed") from None

    assert out_of_memory(caught(allocate), HERE) == ("memory", True)
    assert out_of_memory(caught(wrap), HERE) == ("memory", True)


def test_error_that_the_app_makes_up_is_not_real():
    def pretend():
        raise MemoryError("this device has 2 MB")

    assert out_of_memory(caught(pretend), HERE) == ("memory", False)
    assert out_of_memory(caught(pretend), HERE / "another-app") == ("memory", True)
