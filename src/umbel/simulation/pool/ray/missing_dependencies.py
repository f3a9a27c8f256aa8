"""Finds the clients that fail only because their machine lacks what the server's has."""

import os
import re
from importlib.machinery import PathFinder

from umbel.flower.calls import Fault

_MISSING_FILE = re.compile(
    r"No such file or directory: '?(?P<path>[^'\n]+)|FileNotFoundError: (?P<numpys>.+) not found\."
)
_MISSING_PACKAGE = re.compile(r"No module named '(\w+)'")


def blame_missing_parts(fault: Fault, machine: str) -> Fault:
    """Blame the machine if its client lacked a file or a package that the server's machine has."""
    if file := _MISSING_FILE.search(fault.reason):
        is_here = os.path.exists(file["path"] or file["numpys"])  # noqa: PTH110 - it never raises
    elif package := _MISSING_PACKAGE.search(fault.reason):
        is_here = PathFinder.find_spec(package[1]) is not None
    else:
        return fault
    reason = f"{fault.reason}; the server's machine has it, so put it on {machine} too"
    return fault._replace(reason=reason, blames_host=True) if is_here else fault
