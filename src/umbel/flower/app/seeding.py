"""Seeds the global random sources of Python, numpy and PyTorch."""

import hashlib
import importlib.abc
import importlib.util
import os
import random
import secrets
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from umbel.flower.app.determinism import prefer_deterministic_algorithms


def seed_everything(*key: int | str, in_worker: bool = False) -> None:
    """Seed all three from `key`, such as (seed, round, client).

    If PyTorch is not imported yet, it is seeded when it is.
    """
    if torch := sys.modules.get("torch"):
        prefer_deterministic_algorithms(torch)
    if _ENTROPY.is_secret:
        use_system_entropy()
        return
    digest = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
    python_seed, numpy_seed, torch_seed = struct.unpack("<QII", digest)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    _ENTROPY.restart(digest)
    if torch is None:
        _LATE_TORCH.seed = torch_seed
        if _LATE_TORCH not in sys.meta_path:
            sys.meta_path.insert(0, _LATE_TORCH)
    elif in_worker and not _has_accelerator(torch):  # a question that is unsafe before a fork
        torch.default_generator.manual_seed(torch_seed)  # a hundredth of manual_seed's cost
    else:
        torch.manual_seed(torch_seed)


def use_system_entropy() -> None:
    """From now on, ignore every key, and neither save nor restore the sources.

    Noise that can be drawn again, from a known seed or from a checkpoint, protects nobody.
    """
    _ENTROPY.is_secret = True
    vars(np.random.bit_generator)["randbits"] = secrets.randbits
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
    _LATE_TORCH.seed = secrets.randbits(64)
    if _LATE_TORCH not in sys.meta_path:
        sys.meta_path.insert(0, _LATE_TORCH)


def reseed_from_system(value: Any) -> None:
    """If this is a random generator, give it a state that nobody knows."""
    torch = sys.modules.get("torch")
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = type(value.bit_generator)(secrets.randbits(128)).state
    elif isinstance(value, random.Random | np.random.RandomState) or (
        torch and isinstance(value, torch.Generator)
    ):
        value.seed()


def uses_system_entropy() -> bool:
    """Whether `use_system_entropy` has been called."""
    return _ENTROPY.is_secret


def random_state() -> dict[str, Any]:
    """Where all the sources stand."""
    if _ENTROPY.is_secret:
        return {}
    version, words, gaussian = random.getstate()
    state = {
        "python": (version, np.array(words, np.uint32), gaussian),
        "numpy": np.random.get_state(legacy=False),
        "entropy": _ENTROPY.state,
    }
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        state["cuda"] = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return state


def restore_random_state(state: Mapping[str, Any]) -> None:
    """Put all the sources back where `random_state` found them."""
    if _ENTROPY.is_secret or not state:
        use_system_entropy()
        return
    if "torch" in state:
        torch = importlib.import_module("torch")
        torch.set_rng_state(state["torch"])
        torch.cuda.set_rng_state_all(state["cuda"])
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    _ENTROPY.restart(state["entropy"])


def bookmark_sources() -> Callable[[], None]:
    """Note where the sources stand, and return what puts them back.

    It does the job of the two functions above at half the cost, since nothing is to be stored.
    """
    if _ENTROPY.is_secret:
        return use_system_entropy
    python, entropy, torch = random.getstate(), _ENTROPY.state, importlib.import_module("torch")
    numpy: Any = np.random.get_state(legacy=False)
    if "key" in numpy["state"]:
        numpy["state"]["key"] = memoryview(numpy["state"]["key"])  # it is read word by word
    cpu = torch.get_rng_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def go_back() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        _ENTROPY.restart(entropy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(cuda)

    return go_back


@cache
def _has_accelerator(torch: ModuleType) -> bool:
    return not hasattr(torch, "accelerator") or bool(torch.accelerator.is_available())


class _Entropy:
    """Stands in for the system's entropy, where numpy asks for it: in `default_rng()` and such."""

    def __init__(self) -> None:
        self.state = b""
        self.is_secret = False
        # Each child of a fork, such as a data loader's worker, needs numbers of its own.
        os.register_at_fork(
            after_in_parent=lambda: self._advance(b"parent"),
            after_in_child=lambda: self._advance(b"child"),
        )

    def restart(self, seed: bytes) -> None:
        self.state = seed
        vars(np.random.bit_generator)["randbits"] = self._bits

    def _bits(self, count: int) -> int:
        self._advance(b"draw")
        return random.Random(self.state).getrandbits(count)

    def _advance(self, step: bytes) -> None:
        self.state = hashlib.blake2b(self.state + step).digest()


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
                prefer_deterministic_algorithms(module)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec


_ENTROPY = _Entropy()
_LATE_TORCH = _LateTorch()
