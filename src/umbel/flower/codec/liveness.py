"""Finds the local variables of a running function that it may still read, as a compiler does."""

import dis
import re
from types import FrameType

_LAST_STEPS = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def live_variables(frame: FrameType) -> set[str]:
    """The variables that some path from here reads before it sets them.

    Any step may raise, so the function's exception handlers count as such paths too.
    """
    steps = list(dis.get_instructions(frame.f_code))
    places = {step.offset: place for place, step in enumerate(steps)}
    live: list[set[str]] = [set() for _ in range(len(steps) + 1)]
    has_grown = True
    while has_grown:
        has_grown = False
        for place, step in reversed(list(enumerate(steps))):
            names = set() if step.opname.startswith(_LAST_STEPS) else set(live[place + 1])
            if step.opcode in dis.hasjrel:
                names |= live[places[step.argval]]
            for action, name in reversed(_accesses(step)):
                (names.discard if action == "STORE" else names.add)(name)
            has_grown |= names != live[place]
            live[place] = names
    here = max(place for offset, place in places.items() if offset <= frame.f_lasti)
    handlers = (place for place, step in enumerate(steps) if step.opname == "PUSH_EXC_INFO")
    return live[here].union(*(live[place] for place in handlers))


def _accesses(step: dis.Instruction) -> list[tuple[str, str]]:
    """What a step does to which variables. Since Python 3.13, one step may access two."""
    actions = re.findall(r"(LOAD|STORE|DELETE)_(?:FAST|DEREF|CLOSURE)", step.opname)
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return list(zip(actions, names, strict=False))
