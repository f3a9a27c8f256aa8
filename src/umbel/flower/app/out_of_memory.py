"""Tells from an exception whether a client ran out of memory or of VRAM."""

import dis
import errno
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from umbel.flower.app.loading import is_apps_own

_VRAM_WORDINGS = re.compile(
    r"CUDA (driver )?(error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|Triton Error \[CUDA\]: out of memory|cupy\S*OutOfMemoryError"
    # cuBLAS and cuDNN say "not initialized" when there is no room for their handle.
    r"|CU(BLAS|DNN)_STATUS_(\w*ALLOC\w*_FAILED|NOT_INITIALIZED)"
    r"|OOM when allocating.*GPU|RESOURCE_EXHAUSTED: Out of memory"  # TensorFlow and JAX
    r"|ResourceExhaustedError(?s:.*)failed to allocate memory"
    # VRAM that cannot be had at all: another process has the GPU to itself, or it is damaged.
    r"|CUDA-capable device.* busy or unavailable|uncorrectable ECC error"
)
_RAM_WORDINGS = re.compile(
    r"can't allocate memory|std::bad_alloc|workers are out of shared memory"  # PyTorch
    r"|OOM when allocating.*CPU"  # TensorFlow
)


class OutOfMemory(NamedTuple):
    """A failed allocation."""

    resource: Literal["memory", "vram"]
    is_real: bool
    """False if a `raise` in the app's own code made the error, as to play a small device."""


def out_of_memory(error: BaseException, app_directory: Path | None = None) -> OutOfMemory | None:
    """The failed allocation behind an error, even if the app or a library has wrapped it."""
    found = [
        OutOfMemory(resource, not (app_directory and _is_raised_by_app(link, app_directory)))
        for link in _chain(error)
        if (resource := _lacking_resource(link))
    ]
    return max(found, key=lambda failure: failure.is_real, default=None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _lacking_resource(error: BaseException) -> Literal["memory", "vram"] | None:
    text = traceback.format_exception_only(error)[0]
    if _VRAM_WORDINGS.search(text):
        return "vram"
    is_refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    if is_refused or isinstance(error, MemoryError) or _RAM_WORDINGS.search(text):
        return "memory"
    return None


def _is_raised_by_app(error: BaseException, app_directory: Path) -> bool:
    """A native allocator has no frame, so its error seems to come from the line that called it."""
    if (origin := error.__traceback__) is None:
        return False
    while origin.tb_next:
        origin = origin.tb_next
    code = origin.tb_frame.f_code
    is_raise = dis.opname[code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and is_apps_own(code.co_filename, app_directory)
