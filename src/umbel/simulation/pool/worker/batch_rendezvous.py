"""Lets the calls in a worker meet at `umbel.batched.train`, to be trained together.

Each call of a group runs the app's own handler, mods and all, in a greenlet. At `train` it hands in
its request and is set aside. When all have got there or have ended, the requests are trained, and
each call goes on with its result. Nothing runs in parallel, so no call sees another's seeds.

A call of `umbel.batched.fit` waits for nobody. It is given a faster loop of its own.
"""

import pickle
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar, cast

from greenlet import getcurrent, greenlet

from umbel.batched.training import Trained, TrainingRequest, train_alone, trainers
from umbel.flower.app.identity import act_as, acting_as
from umbel.flower.app.out_of_memory import out_of_memory
from umbel.flower.app.seeding import bookmark_random_state, random_state
from umbel.flower.calls import PackedReply

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

    from umbel.batched.loop import Loss, PlainLoop

_Outcome = TypeVar("_Outcome")


class BatchRendezvous:
    """If it is not `enabled`, every client trains in a plain loop."""

    def __init__(self, *, enabled: bool) -> None:
        self._steps: dict[greenlet, int] = {}
        self._hub: greenlet | None = None
        self._refused_steps: set[object] = set()
        self._told_obstacles: set[str] = set()
        self._notices: list[str] = []
        if enabled:
            trainers.append(self)

    def run_one(self, call: Callable[[], _Outcome]) -> tuple[_Outcome, int]:
        """Its outcome, and how many of its steps could have been taken in a group."""
        self._steps = {getcurrent(): 0}
        return self._with_notice(call()), self._steps.pop(getcurrent())

    def run(self, calls: Sequence[Callable[[], _Outcome]]) -> list[tuple[_Outcome, int]]:
        """The same for a group of calls."""
        self._hub = getcurrent()
        members = [greenlet(call) for call in calls]
        self._steps = dict.fromkeys(members, 0)
        said = {member: member.switch() for member in members}
        while requests := {member: said[member] for member in members if not member.dead}:
            for member, trained in _train(requests).items():
                said[member] = member.switch(trained)
        self._hub = None
        return [(self._with_notice(said[member]), self._steps.pop(member)) for member in members]

    def _with_notice(self, outcome: _Outcome) -> _Outcome:
        """Have a reply carry a reason why `fit` is slow, if this worker has one to give yet."""
        if self._notices and isinstance(outcome, PackedReply) and not outcome.warning:
            return cast(_Outcome, outcome._replace(warning=self._notices.pop(0)))
        return outcome

    def make_loop(self, model: "Module", optimizer: "Optimizer", loss: "Loss") -> "PlainLoop":
        """Return the loop for a client's call of `fit`."""
        from umbel.batched.fast_loop import FastLoop

        return FastLoop(model, optimizer, loss, self._note_obstacle)

    def _note_obstacle(self, obstacle: str) -> None:
        if obstacle not in self._told_obstacles:
            self._told_obstacles.add(obstacle)
            self._notices.append(
                f"umbel.batched.fit is no faster than a plain loop for a client, because {obstacle}"
            )

    def train(self, request: TrainingRequest) -> Trained:
        """Take the steps of a client's call of `train`, in its group if it has one."""
        import torch

        if threading.current_thread() is not threading.main_thread():
            return train_alone(request)
        member = getcurrent()
        # These modes belong to the thread, and would reach the other calls.
        has_mode = torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled()
        may_join = member in self._steps and not has_mode
        trained = self._wait(self._hub, request) if self._hub and may_join else None
        obstacle = None
        try:
            trained = trained or _train_stacked([request])[0]
        except Exception as error:
            if out_of_memory(error):  # the plain loop might fit, but it rounds differently
                raise
            obstacle = str(error).strip().partition("\n")[0]
        if trained is None:
            trained = train_alone(request)  # if the step is at fault, this tells where
            self._report_refusal(request, obstacle)
        elif may_join:
            self._steps[member] += len(request.batches)
        return trained

    def _report_refusal(self, request: TrainingRequest, obstacle: str | None) -> None:
        """The next client still tries, or its rounding would depend on who came before it."""
        code = getattr(request.step, "__code__", type(request.step))
        if code not in self._refused_steps:
            self._refused_steps.add(code)
            print(
                f"vmap cannot take this step, so clients train one by one: {obstacle}",
                file=sys.stderr,
            )

    def _wait(self, hub: greenlet, request: TrainingRequest) -> Trained | None:
        import torch

        node, restore_sources, has_gradients = (
            acting_as(),
            bookmark_random_state(),
            torch.is_grad_enabled(),
        )
        # The other clients' handlers run meanwhile, and may fill the same buffers.
        request.batches[:] = [tuple(part.clone() for part in batch) for batch in request.batches]
        torch.set_grad_enabled(True)
        trained: Trained | None = hub.switch(request)
        torch.set_grad_enabled(has_gradients)
        restore_sources()
        act_as(node)
        return trained


def _train(requests: dict[greenlet, TrainingRequest]) -> dict[greenlet, Trained | None]:
    """Where something goes wrong, each client gets None and tries alone, so no other suffers."""
    from umbel.batched.stacking import stacking_key

    alike: dict[object, list[greenlet]] = defaultdict(list)
    for member, request in requests.items():
        alike[stacking_key(request)].append(member)
    results: dict[greenlet, Trained | None] = dict.fromkeys(requests)
    for members in alike.values():
        with suppress(Exception):
            results |= zip(members, _train_stacked([requests[m] for m in members]), strict=True)
    return results


def _train_stacked(requests: Sequence[TrainingRequest]) -> list[Trained]:
    """`vmap` refuses PyTorch's random numbers, but would give a whole group one draw of numpy's."""
    from umbel.batched.stacking import train_together

    restore_sources, before = bookmark_random_state(), _random_position()
    try:
        trained = train_together(requests)
        if _random_position() != before:
            raise RuntimeError("it draws random numbers")
    except Exception:
        restore_sources()
        raise
    return trained


def _random_position() -> bytes:
    state = random_state()
    return pickle.dumps([state.get(source) for source in ("python", "numpy", "entropy")])
