"""Seeds the global random sources of Python, numpy and PyTorch."""

import hashlib
import importlib.abc
import importlib.util
import os
import pickle
import random
import secrets
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from umbel.flower.app.determinism import prefer_deterministic_algorithms
from umbel.flower.app.generators import module_generators


def seed_everything(*key: int | str, in_worker: bool = False) -> None:
    """Seed Python, numpy and PyTorch from a key such as (seed, round, client).

    If PyTorch is not imported yet, it is seeded when it is. `in_worker` says that this process will
    not fork, which allows a faster way of seeding PyTorch.
    """
    if torch := sys.modules.get("torch"):
        prefer_deterministic_algorithms(torch)
    if _ENTROPY.uses_system:
        use_system_entropy()
        return
    digest = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
    python_seed, numpy_seed, torch_seed = struct.unpack("<QII", digest)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    _ENTROPY.restart(digest)
    module_generators.seed(digest)
    _TORCH_IMPORT_HOOK.seed = torch_seed
    if torch is None:
        _TORCH_IMPORT_HOOK.install(torch_seed)
    elif in_worker and not _has_accelerator(torch):  # asking is unsafe before a fork
        torch.default_generator.manual_seed(torch_seed)  # 1% of the cost of torch.manual_seed
    else:
        torch.manual_seed(torch_seed)


def use_system_entropy() -> None:
    """From now on, draw from the system's entropy: ignore seeds, and keep no random state.

    This is for differential privacy. Noise that can be drawn again, from a known seed or from a
    checkpoint, protects nobody.
    """
    _ENTROPY.uses_system = True
    vars(np.random.bit_generator)["randbits"] = secrets.randbits
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
    _TORCH_IMPORT_HOOK.install(secrets.randbits(64))


def draw_from_secret(secret: bytes) -> None:
    """Seed the global random sources from a secret, until `use_system_entropy` is called again."""
    digest = hashlib.blake2b(secret).digest()
    random.seed(digest[:24])
    np.random.seed(np.frombuffer(digest[24:56], np.uint32))
    _ENTROPY.restart(secret)
    torch_seed = int.from_bytes(digest[56:])
    if torch := sys.modules.get("torch"):
        torch.manual_seed(torch_seed)
    _TORCH_IMPORT_HOOK.install(torch_seed)


def reseed_from_system(value: Any) -> None:
    """If `value` is a random generator, reseed it from the system's entropy."""
    torch = sys.modules.get("torch")
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = type(value.bit_generator)(secrets.randbits(128)).state
    elif isinstance(value, random.Random | np.random.RandomState) or (
        torch and isinstance(value, torch.Generator)
    ):
        value.seed()


def uses_system_entropy() -> bool:
    """Whether `use_system_entropy` has been called."""
    return _ENTROPY.uses_system


def entropy_draws() -> int:
    """How often numpy has been given seeded entropy, as for an unseeded `default_rng()`."""
    return _ENTROPY.draws


def skip_entropy_draws(count: int) -> None:
    """Have the next seeding leave out the draws that libraries have made ahead of it."""
    _ENTROPY.skipped_draws = count


def random_state() -> dict[str, Any]:
    """Return the state of all global random sources, or nothing under system entropy."""
    if _ENTROPY.uses_system:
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
    """Put all global random sources back to a state that `random_state` returned."""
    if _ENTROPY.uses_system or not state:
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


def random_position() -> bytes:
    """A value that changes whenever a number is drawn from a source that is seeded for a call."""
    torch = sys.modules.get("torch")
    sources = random.getstate(), np.random.get_state(legacy=False), _ENTROPY.state
    return pickle.dumps(
        [sources, torch and torch.get_rng_state().numpy(), module_generators.position()]
    )


def drawn_position() -> bytes:
    """A value that changes whenever a number is drawn, and not when PyTorch is merely imported."""
    torch_state = None
    if torch := sys.modules.get("torch"):
        seeded = torch.Generator().manual_seed(_TORCH_IMPORT_HOOK.seed).get_state()
        torch_state = None if seeded.equal(state := torch.get_rng_state()) else state.numpy()
    return pickle.dumps([random.getstate(), np.random.get_state(), _ENTROPY.state, torch_state])


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Run code as if in another process: what it seeds, draws or imports changes no later draw."""
    state, hook_seed, torch = random_state(), _TORCH_IMPORT_HOOK.seed, sys.modules.get("torch")
    torch_seed = torch.initial_seed() if torch else hook_seed
    try:
        yield
    finally:
        _TORCH_IMPORT_HOOK.seed = hook_seed
        if torch := sys.modules.get("torch"):
            torch.manual_seed(torch_seed)  # for what had no state yet, as a GPU that was unused
        restore_random_state(state)


def stop_seeding() -> None:
    """Let numpy's unseeded generators, and a later import of PyTorch, use real entropy again."""
    vars(np.random.bit_generator)["randbits"] = secrets.randbits
    if _TORCH_IMPORT_HOOK in sys.meta_path:
        sys.meta_path.remove(_TORCH_IMPORT_HOOK)


def bookmark_random_state() -> Callable[[], None]:
    """Note the state of all global random sources, and return a function that restores it.

    This costs half as much as `random_state` with `restore_random_state`, since the state need not
    be fit for a checkpoint.
    """
    if _ENTROPY.uses_system:
        return use_system_entropy
    python, entropy, torch = random.getstate(), _ENTROPY.state, importlib.import_module("torch")
    numpy: Any = np.random.get_state(legacy=False)
    if "key" in numpy["state"]:
        numpy["state"]["key"] = memoryview(numpy["state"]["key"])  # faster for set_state to index
    cpu = torch.get_rng_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    own = module_generators.states()

    def restore() -> None:
        module_generators.set_states(own)
        random.setstate(python)
        np.random.set_state(numpy)
        _ENTROPY.restart(entropy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(cuda)

    return restore


@cache
def _has_accelerator(torch: ModuleType) -> bool:
    return not hasattr(torch, "accelerator") or bool(torch.accelerator.is_available())


class _SeededEntropy:
    """Replaces the system's entropy where numpy asks for it, as in an unseeded `default_rng()`."""

    def __init__(self) -> None:
        self.state = b""
        self.uses_system = False
        self.draws = self.skipped_draws = 0
        # Each child of a fork, such as a data loader's worker, needs numbers of its own.
        os.register_at_fork(
            after_in_parent=lambda: self._advance(b"parent"),
            after_in_child=lambda: self._advance(b"child"),
        )

    def restart(self, seed: bytes) -> None:
        self.state = seed
        vars(np.random.bit_generator)["randbits"] = self._bits
        while self.skipped_draws:
            self.skipped_draws -= 1
            self._advance(b"draw")

    def _bits(self, count: int) -> int:
        self.draws += 1
        self._advance(b"draw")
        return random.Random(self.state).getrandbits(count)

    def _advance(self, step: bytes) -> None:
        self.state = hashlib.blake2b(self.state + step).digest()


class _TorchImportHook(importlib.abc.MetaPathFinder):
    """An import hook that seeds PyTorch at once, before the app can build a model with it."""

    seed = 0
    """The last that `seed_everything` has had for PyTorch, whether that was imported or not."""
    _searching = False

    def install(self, seed: int) -> None:
        self.seed = seed
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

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


_ENTROPY = _SeededEntropy()
_TORCH_IMPORT_HOOK = _TorchImportHook()
