"""Reads examples from numpy's .npy format."""

from pathlib import Path
from typing import Any

import numpy as np

from umbel.errors import InputError
from umbel.memory import check_memory
from umbel.splitting.models.data_file import MAX_DATA_VALUES, DataFile


def read_npy(path: Path, file: DataFile) -> Any:
    """Return a file's array of numbers. It is mapped, so its size is checked before it is read."""
    if file.label or file.drop:
        raise InputError(f"{path} holds only inputs, so leave out --label and --drop")
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # numpy parses the header as Python, and raises what that does
        raise InputError(
            f"{path} is not an array of numbers, or is cut short ({str(error)[:200]}); "
            "save it again with numpy.save"
        ) from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{path} holds {array.dtype}; save an array of real numbers")
    if array.size > MAX_DATA_VALUES:
        raise InputError(f"{path} has over {MAX_DATA_VALUES:,} values; give a sample of it")
    check_memory(array.size * 8, path)
    return array
