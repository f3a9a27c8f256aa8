"""Keeps a cache in a ClientApp's module from making the weights depend on the number of workers.

The call that fills a cache, such as one with a model, may draw random numbers for it. All that it
draws afterwards then differs from what it would draw in a worker whose cache is full. So each
worker's first call is watched. If a function has both filled a cache and drawn numbers, the call is
run again with the cache full, and that reply is used. If the reply even depends on the numbers in
the cache, nothing can make it repeat, and the user is told the variable.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType
from typing import Any

from umbel.flower.app.generators import module_generators
from umbel.flower.app.modules import is_own_module
from umbel.flower.app.seeding import random_position
from umbel.flower.calls import Call, Fault, PackedReply
from umbel.flower.codec.originals import Originals
from umbel.flower.codec.variables import Variable, values_of, variables_of, variables_of_module
from umbel.units import format_some

Outcome = PackedReply | Fault


class _Cache:
    """A variable that is None or an empty container after the import, or a cached function."""

    def __init__(self, name: str, variable: Variable) -> None:
        self.name = name
        self._variable = variable
        self._value: Any = variable.get()

    @staticmethod
    def could_be(value: object) -> bool:
        is_empty = isinstance(value, dict | list | set) and not value
        return value is None or is_empty or hasattr(type(value), "cache_clear")

    def is_used_by(self, code: CodeType) -> bool:
        if wrapped := getattr(self._value, "__wrapped__", None):
            return code is getattr(wrapped, "__code__", None)
        short_name = self.name.replace(":", ".").rpartition(".")[2].partition(" ")[0]
        return short_name in code.co_names or short_name in code.co_freevars

    def size(self) -> object:
        """A value that changes when something is put in."""
        if hasattr(self._value, "cache_info"):
            return object()  # its function runs only to fill it
        value = values_of({"": self._variable}).get("")
        return (value is None, len(value) if isinstance(value, dict | list | set) else 0)

    def emptier(self) -> Callable[[], None]:
        """Return a function that puts the cache back as it is now."""
        value = values_of({"": self._variable}).get("")
        items = copy.copy(value) if isinstance(value, dict | list | set) else None

        def put_back() -> None:
            self._variable.set(value)
            getattr(value, "cache_clear", int)()
            if isinstance(value, dict | list | set):
                value.clear()
                (value.extend if isinstance(value, list) else value.update)(items or ())

        return put_back


class ModuleState:
    """The generators and the caches that a ClientApp has after its import."""

    def __init__(self) -> None:
        self.leaves_tracing = False
        """Whether the slower profile hook watches calls, since a debugger needs the other."""
        self._originals = Originals(skims=True)
        self._modules: set[str] = set()
        variables, objects = self._index_new_modules()
        module_generators.adopt(objects, None)
        self._caches = [
            _Cache(name, variables[name])
            for name, value in values_of(variables).items()
            if _Cache.could_be(value) and " of " not in name
        ]
        self._settled_types: set[str] = set()
        self._is_watching = False

    def run(self, call: Call, answer: Callable[[Call], Outcome]) -> Outcome:
        """Answer a call as a worker would that has imported all and whose caches are full."""
        outcome = self._run_watched(call, answer)
        if len(sys.modules) != len(self._modules):
            _, objects = self._index_new_modules()
            if module_generators.adopt(objects, self._originals.path_of):
                return answer(call)
        return outcome

    def _index_new_modules(self) -> tuple[dict[str, Variable], list[object]]:
        """Return the variables and the objects of the app's modules that are new to this worker."""
        known, self._modules = self._modules, set(sys.modules)
        variables: dict[str, Variable] = {}
        for module in sorted(filter(is_own_module, self._modules - known)):
            variables |= variables_of_module(module)
        objects = []
        while found := self._originals.add(values_of(variables), are_variables=True):
            objects += found
            variables = variables_of(found) | variables
        return variables, objects

    def _run_watched(self, call: Call, answer: Callable[[Call], Outcome]) -> Outcome:
        is_known = not self._caches or call.message_type in self._settled_types
        if is_known or self._is_watching or (sys.gettrace() and not self.leaves_tracing):
            return answer(call)
        emptiers = {cache: cache.emptier() for cache in self._caches}
        outcome, suspects = self._watch(partial(answer, call))
        if isinstance(outcome, Fault):
            return outcome
        if not suspects:
            self._settled_types.add(call.message_type)
            return outcome
        return self._with_full_caches(call, answer, {cache: emptiers[cache] for cache in suspects})

    def _with_full_caches(
        self,
        call: Call,
        answer: Callable[[Call], Outcome],
        emptiers: dict[_Cache, Callable[[], None]],
    ) -> Outcome:
        def refill(filling: Call) -> None:
            """What the app draws once from a generator of its own is the same in every worker."""
            for empty in emptiers.values():
                empty()
            with module_generators.as_imported():
                answer(filling)

        position, outcome = random_position(), answer(call)
        if random_position() == position:  # nothing was drawn for the caches
            self._caches = [cache for cache in self._caches if cache not in emptiers]
            return outcome
        replies = []
        for filling in (call._replace(seed_key=(*call.seed_key, "other")), call):
            refill(filling)
            replies.append(answer(call))
        other, outcome = replies
        if isinstance(outcome, Fault) or _arrays_of(other) == _arrays_of(outcome):
            return outcome
        self._caches = [cache for cache in self._caches if cache not in emptiers]
        names = format_some([cache.name for cache in emptiers])
        return outcome._replace(
            warning=f"the ClientApp keeps random values in {names} from one call to the next, so "
            "the weights depend on --workers and do not repeat; draw them when the module is "
            "imported, or keep them in context.state"
        )

    def _watch(self, run: Callable[[], Outcome]) -> tuple[Outcome, list[_Cache]]:
        """Run a call, and find the caches that a function has filled while it drew numbers."""
        users: dict[CodeType, list[_Cache]] = {}
        suspects: dict[_Cache, None] = {}
        cleared: set[_Cache] = set()

        def on_call(frame: FrameType, _event: str, _arg: object) -> Any:
            if (caches := users.get(code := frame.f_code)) is None:
                is_own = is_own_module(frame.f_globals.get("__name__"))
                caches = users[code] = [c for c in self._caches if is_own and c.is_used_by(code)]
            if not caches:
                return None
            frame.f_trace_lines = self.leaves_tracing
            return partial(on_return, random_position(), {cache: cache.size() for cache in caches})

        def on_return(position: bytes, sizes: dict[_Cache, object], *event: object) -> None:
            filled = [c for c, size in sizes.items() if event[1] == "return" and c.size() != size]
            if filled and random_position() == position:
                cleared.update(filled)  # so the functions that called this one are not suspects
            suspects.update(dict.fromkeys(cache for cache in filled if cache not in cleared))

        self._is_watching = True
        set_hook = sys.setprofile if self.leaves_tracing else sys.settrace
        set_hook(_as_profile_hook(on_call) if self.leaves_tracing else on_call)
        try:
            return run(), list(suspects)
        finally:
            set_hook(None)
            self._is_watching = False


def _as_profile_hook(on_call: Callable[..., Any]) -> Callable[..., Any]:
    """Have a profile hook call a trace function, and the function that it gives for a frame."""
    on_return: dict[FrameType, Any] = {}

    def hook(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            on_return[frame] = on_call(frame, event, argument)
        elif event == "return" and (function := on_return.pop(frame, None)):
            function(frame, event, argument)

    return hook


def _arrays_of(outcome: Outcome) -> object:
    return outcome.blobs if isinstance(outcome, PackedReply) else None
