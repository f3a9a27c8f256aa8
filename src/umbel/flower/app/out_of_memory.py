"""Tells from an exception whether a client ran out of memory or of VRAM."""

import dis
import errno
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from umbel.flower.app.loading import is_apps_own

_VRAM_MESSAGES = re.compile(
    r"CUDA (driver )?(error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|Triton Error \[CUDA\]: out of memory|cupy\S*OutOfMemoryError"
    # cuBLAS and cuDNN say "not initialized" when there is no room for their handle.
    r"|CU(BLAS|DNN)_STATUS_(\w*ALLOC\w*_FAILED|NOT_INITIALIZED)"
    r"|OOM when allocating.*GPU|RESOURCE_EXHAUSTED: Out of memory"  # TensorFlow and JAX
    r"|ResourceExhaustedError(?s:.*)failed to allocate memory"
    # VRAM that cannot be had at all: another process has the GPU to itself, or it is damaged.
    r"|CUDA-capable device.* busy or unavailable|uncorrectable ECC error"
)
_RAM_MESSAGES = re.compile(
    r"can't allocate memory|std::bad_alloc|workers are out of shared memory"  # PyTorch
    r"|OOM when allocating.*CPU"  # TensorFlow
)


class OutOfMemory(NamedTuple):
    """An allocation that failed, of main memory or of a GPU's memory."""

    resource: Literal["memory", "vram"]
    is_real: bool
    """False if a `raise` in the app's own code made the error, say to imitate a small device."""


def out_of_memory(error: BaseException, app_directory: Path | None = None) -> OutOfMemory | None:
    """Find a failed allocation behind an error, even if the app or a library has wrapped it."""
    found = [
        OutOfMemory(resource, not (app_directory and _is_raised_by_app(link, app_directory)))
        for link in _chain(error)
        if (resource := _exhausted_resource(link))
    ]
    return max(found, key=lambda failure: failure.is_real, default=None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, its cause, the cause of that, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _exhausted_resource(error: BaseException) -> Literal["memory", "vram"] | None:
    text = traceback.format_exception_only(error)[0]
    if _VRAM_MESSAGES.search(text):
        return "vram"
    is_refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    if is_refused or isinstance(error, MemoryError) or _RAM_MESSAGES.search(text):
        return "memory"
    return None


def _is_raised_by_app(error: BaseException, app_directory: Path) -> bool:
    """Whether a `raise` statement in the app's own code made the error.

    A native allocator has no Python frame, so its error also seems to come from the app's line that
    called it. Only the instruction on that line tells the two apart.
    """
    if (origin := error.__traceback__) is None:
        return False
    while origin.tb_next:
        origin = origin.tb_next
    code = origin.tb_frame.f_code
    is_raise = dis.opname[code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and is_apps_own(code.co_filename, app_directory)
