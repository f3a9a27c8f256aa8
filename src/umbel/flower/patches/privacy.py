"""Knows Flower's classes for differential privacy (DP), and notices when an app makes one."""

import functools
import sys
from collections.abc import Callable, Iterable
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from typing import Any

from flwr.client.mod import LocalDpMod as LegacyLocalDpMod
from flwr.clientapp.mod import LocalDpMod
from flwr.server import strategy as legacy_strategies
from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase

_MESSAGE_API_WRAPPERS = (DifferentialPrivacyAdaptiveBase, DifferentialPrivacyFixedClippingBase)
_ALL_WRAPPERS = _MESSAGE_API_WRAPPERS + tuple(
    kind
    for name, kind in vars(legacy_strategies).items()
    if name.startswith(("DifferentialPrivacy", "DPFedAvg"))
)
_LOCAL_DP_MODS = (LocalDpMod, LegacyLocalDpMod)

local_dp_mods_made: set[str] = set()
"""The class names of the local DP mods that the app has made since `patch_local_dp_mods`."""


def is_privacy_wrapper(kind: type) -> bool:
    """Whether a class is one of Flower's strategies that add noise on the server, on either API."""
    return issubclass(kind, _ALL_WRAPPERS)


def patch_local_dp_mods() -> None:
    """Record when the app makes a local DP mod. Later, a closure may hide the mod from view."""
    _call_before_init(_LOCAL_DP_MODS, lambda: local_dp_mods_made.add("LocalDpMod"))


def note_if_local_dp_mod(value: object) -> None:
    """Record a local DP mod that has come from another process, and so was not made in this one."""
    if issubclass(type(value), _LOCAL_DP_MODS):
        local_dp_mods_made.add("LocalDpMod")


def patch_privacy_classes(on_use: Callable[[], object]) -> None:
    """Call `on_use` whenever the app makes one of Flower's DP classes, or imports Opacus."""
    sys.meta_path.insert(0, _OpacusImportHook(on_use))
    _call_before_init((*_LOCAL_DP_MODS, *_ALL_WRAPPERS), on_use)


class _OpacusImportHook(MetaPathFinder):
    """Calls `on_import` just before Opacus is imported, and leaves the import to other finders."""

    def __init__(self, on_import: Callable[[], object]) -> None:
        self._on_import = on_import

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name == "opacus" and PathFinder.find_spec(name):
            self._on_import()


def _call_before_init(kinds: Iterable[Any], callback: Callable[[], object]) -> None:
    for kind in kinds:

        @functools.wraps(kind.__init__)
        def init(self: Any, *args: Any, _stock: Any = kind.__init__, **kwargs: Any) -> None:
            callback()
            _stock(self, *args, **kwargs)

        kind.__init__ = init
