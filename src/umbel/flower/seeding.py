"""Seeds the global random sources of Python, numpy and PyTorch."""

import hashlib
import importlib.abc
import importlib.util
import os
import random
import struct
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np


def seed_everything(*key: int | str, in_worker: bool = False) -> None:
    """Seed all three from `key`, such as (seed, round, client).

    If PyTorch is not imported yet, it is seeded when it is.
    """
    digest = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
    python_seed, numpy_seed, torch_seed = struct.unpack("<QII", digest)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    _ENTROPY.restart(digest)
    if (torch := sys.modules.get("torch")) is None:
        _LATE_TORCH.seed = torch_seed
        if _LATE_TORCH not in sys.meta_path:
            sys.meta_path.insert(0, _LATE_TORCH)
    elif in_worker and not _has_accelerator(torch):  # a question that is unsafe before a fork
        torch.default_generator.manual_seed(torch_seed)  # a hundredth of manual_seed's cost
    else:
        torch.manual_seed(torch_seed)


@cache
def _has_accelerator(torch: ModuleType) -> bool:
    return not hasattr(torch, "accelerator") or bool(torch.accelerator.is_available())


class _Entropy:
    """Stands in for the system's entropy, where numpy asks for it: in `default_rng()` and such."""

    def __init__(self) -> None:
        self._state = b""
        # Each child of a fork, such as a data loader's worker, needs numbers of its own.
        os.register_at_fork(
            after_in_parent=lambda: self._advance(b"parent"),
            after_in_child=lambda: self._advance(b"child"),
        )

    def restart(self, seed: bytes) -> None:
        self._state = seed
        vars(np.random.bit_generator)["randbits"] = self._bits

    def _bits(self, count: int) -> int:
        self._advance(b"draw")
        return random.Random(self._state).getrandbits(count)

    def _advance(self, step: bytes) -> None:
        self._state = hashlib.blake2b(self._state + step).digest()


class _LateTorch(importlib.abc.MetaPathFinder):
    """Seeds PyTorch as soon as it is imported, before the app can build a model with it."""

    seed = 0
    _searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                execute(module)
                module.manual_seed(self.seed)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec


_ENTROPY = _Entropy()
_LATE_TORCH = _LateTorch()
