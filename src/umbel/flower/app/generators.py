"""Seeds the random generators that a ClientApp has made when it was imported."""

import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np


class ModuleGenerators:
    """A worker runs many clients, so a generator that they shared would depend on their order.

    Each call gets a stream of its own instead, made from the call's seed and the generator's.
    """

    def __init__(self) -> None:
        self._generators: list[Any] = []
        self._first_states: list[Any] = []
        self._salts: list[bytes] = []
        self._keeps_first_states = False

    def adopt(self, objects: Iterable[object], name_of: Callable[[object], object] | None) -> bool:
        """From now on, seed those of these objects that are generators, and say if any is.

        The app's own seed is lost if one may have been used already. `name_of` then stands for it.
        """
        count, new = len(self._generators), list(filter(_is_generator, objects))
        self._generators += new
        self._first_states += self.states()[count:]
        for generator, state in zip(new, self._first_states[count:], strict=True):
            self._salts.append(repr(name_of(generator)).encode() if name_of else _as_bytes(state))
        return bool(new)

    def seed(self, digest: bytes) -> None:
        """Seed each generator for a call."""
        if self._keeps_first_states:
            self.set_states(self._first_states)
            return
        for generator, salt in zip(self._generators, self._salts, strict=True):
            seed = int.from_bytes(hashlib.blake2b(salt + digest, digest_size=8).digest())
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            elif isinstance(generator, np.random.RandomState):
                generator.seed(divmod(seed, 1 << 32))
            else:
                getattr(generator, "manual_seed", generator.seed)(seed)

    @contextmanager
    def as_imported(self) -> Iterator[None]:
        """Have calls find the generators as the app has seeded them."""
        self._keeps_first_states = True
        try:
            yield
        finally:
            self._keeps_first_states = False

    def states(self) -> list[Any]:
        """The state of each generator."""
        return [
            g.bit_generator.state
            if isinstance(g, np.random.Generator)
            else (g.getstate if isinstance(g, random.Random) else g.get_state)()
            for g in self._generators
        ]

    def set_states(self, states: Sequence[Any]) -> None:
        """Put back what `states` gave."""
        for generator, state in zip(self._generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(state)

    def position(self) -> list[bytes]:
        """A value that changes whenever a number is drawn."""
        return [_as_bytes(state) for state in self.states()]


def _is_generator(value: object) -> bool:
    """The global generators are seeded as such, and the system's cannot be."""
    torch = sys.modules.get("torch")
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    shared = (
        vars(random)["_inst"],
        vars(np.random.mtrand)["_rand"],
        torch and torch.default_generator,
    )
    is_own = not isinstance(value, random.SystemRandom) and all(value is not s for s in shared)
    return is_own and (
        isinstance(value, kinds) or bool(torch and isinstance(value, torch.Generator))
    )


def _as_bytes(state: Any) -> bytes:
    return pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)


module_generators = ModuleGenerators()
