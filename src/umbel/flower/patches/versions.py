"""Every way in which the supported versions of Flower differ, as far as Umbel is concerned.

The rest of Umbel is written for the newest version. It imports from here each name that an older
one has elsewhere, or lacks. Such a name is looked up when it is first asked for, so a process that
only wants to know the version does not load Flower.
"""

import importlib
import pkgutil
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

Minor = tuple[int, int]
"""The first two numbers of a version. Its patch releases are taken to behave alike."""

OLDEST: Minor = (1, 22)
NEWEST_TESTED: Minor = (1, 42)

# By its newest name: the version in which something moved there, and the module that had it before.
MOVED: dict[str, tuple[Minor, str]] = {
    "flwr.app:UserConfig": ((1, 26), "flwr.common.typing"),
    "flwr.app:DEFAULT_TTL": ((1, 31), "flwr.common.message"),
    "flwr.app.message.typeddict:TypedDict": ((1, 31), "flwr.common.record.typeddict"),
    "flwr.compat.common.recorddict_compat": ((1, 32), "flwr.common"),
    "flwr.supercore.differential_privacy": ((1, 32), "flwr.common"),
    "flwr.supercore.object_ref:load_app": ((1, 32), "flwr.common.object_ref"),
    "flwr.supercore.run:Run": ((1, 32), "flwr.common.typing"),
    "flwr.supercore.logger:console_handler": ((1, 35), "flwr.common.logger"),
}
# By name: the version that added something, and what stands in for it before.
ADDED: dict[str, tuple[Minor, object]] = {
    "flwr.proto.node_pb2:NodeInfo": ((1, 23), SimpleNamespace),
    "flwr.supercore.constant:NodeStatus": ((1, 23), SimpleNamespace(ONLINE="online")),
    "flwr.common.constant:ErrorCode.CLIENT_APP_CRASHED": ((1, 24), 8),
    "flwr.supercore.constant:SYSTEM_MESSAGE_TYPE": ((1, 26), "system"),
    "flwr.supercore.task_identity:TaskIdentity": (
        (1, 38),
        SimpleNamespace(run_id=None, task_id=None, node_id=None),
    ),
}

_FEDERATION = """
[tool.flwr.federations]  # for `flwr run` before Flower 1.26
default = "local"

[tool.flwr.federations.local]
options.num-supernodes = 10
"""


def version_on_disk() -> str:
    """Read the version of the Flower that a new process would import, such as "1.42.0"."""
    from importlib.metadata import version

    return version("flwr")


def minor_of(version: str) -> Minor:
    """Return the first two numbers of a version. Raises `ValueError` if it has none."""
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)


def format_minor(minor: Minor) -> str:
    """Write a minor version as "1.42"."""
    return "{}.{}".format(*minor)


@cache
def installed() -> Minor:
    """The minor version of this process's Flower."""
    return minor_of(version_on_disk())


def find(name: str) -> Any:
    """Return what the newest Flower has under a name such as "flwr.app:Array.numpy"."""
    for new, (since, stand_in) in ADDED.items():
        if installed() < since and (path := _path_below(new, name)) is not None:
            return _follow(stand_in, path)
    for new, (since, module) in MOVED.items():
        if installed() < since and (path := _path_below(new, name)) is not None:
            old = f"{module}{':' if ':' in new else '.'}{_last_word(new)}"
            return _follow(_import(old), path)
    return _import(name)


def _import(name: str) -> Any:
    return pkgutil.resolve_name(name if ":" in name else f"{name}:")


def _path_below(owner: str, name: str) -> list[str] | None:
    """The attributes that lead from `owner` to `name`, or None if that is not within it."""
    first, words = re.split("[.:]", owner), re.split("[.:]", name)
    return words[len(first) :] if words[: len(first)] == first else None


def _follow(value: Any, path: list[str]) -> Any:
    for attribute in path:
        value = getattr(value, attribute)
    return value


def _last_word(name: str) -> str:
    return re.split("[.:]", name)[-1]


if TYPE_CHECKING:
    from flwr.app import DEFAULT_TTL as DEFAULT_TTL
    from flwr.app import Message
    from flwr.app import UserConfig as UserConfig
    from flwr.app.message.typeddict import TypedDict as TypedDict
    from flwr.compat.common import recorddict_compat as recorddict_compat
    from flwr.proto.node_pb2 import NodeInfo as NodeInfo
    from flwr.supercore import differential_privacy as differential_privacy
    from flwr.supercore.constant import SYSTEM_MESSAGE_TYPE as SYSTEM_MESSAGE_TYPE
    from flwr.supercore.constant import NodeStatus as NodeStatus
    from flwr.supercore.logger import console_handler as console_handler
    from flwr.supercore.run import Run as Run
    from flwr.supercore.task_identity import TaskIdentity as TaskIdentity

    CLIENT_APP_CRASHED: int
else:

    def __getattr__(word: str) -> Any:
        for name in MOVED | ADDED:
            if _last_word(name) == word:
                return find(name)
        raise AttributeError(f"module {__name__!r} has no attribute {word!r}")


def load_app(reference: str, error_type: type[Exception], directory: Path) -> Any:
    """Import an object from a folder in `sys.path`. Raises `error_type` if its module lacks it.

    Before 1.32, Flower also raises that for a package that the module needs, and hides its name.
    """
    importlib.import_module(reference.partition(":")[0])
    load: Callable[..., Any] = find("flwr.supercore.object_ref:load_app")
    return load(reference, error_type, directory)


def sign_as_sent(message: "Message", run_id: int, node_id: int) -> None:
    """Name a message's run and sender, which before 1.38 is the Grid's job and not its own."""
    if installed() < (1, 38):
        vars(message.metadata).update(_run_id=run_id, _src_node_id=node_id)


def extra_app_sections() -> str:
    """What else a new app's `pyproject.toml` needs, so that the installed `flwr run` takes it.

    Later versions keep these settings in a file of their own, and would rewrite the app's.
    """
    return _FEDERATION if installed() < (1, 26) else ""
