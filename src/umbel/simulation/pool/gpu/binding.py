"""Binds a worker to one GPU, and keeps it there whatever the app does to the environment."""

import os
import re

from umbel.profiling.cards import cards_named, visible_cards

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_NAMES_A_GPU = re.compile(r"\s*(\d|GPU-|MIG-)")


def bind_to_gpu(uuid: str) -> None:
    """Let this process see only this GPU, or none if the app hides all, as with "" or "-1".

    Setting the variable back after the app's import would be too late for one that starts CUDA.
    """

    class BoundEnviron(os._Environ[str]):
        def __setitem__(self, key: str, value: str) -> None:
            is_other_gpu = key == VISIBLE_DEVICES and _NAMES_A_GPU.match(value)
            super().__setitem__(key, uuid if is_other_gpu else value)

        def __delitem__(self, key: str) -> None:
            super().__delitem__(key)
            if key == VISIBLE_DEVICES:
                os.putenv(key, uuid)  # CUDA reads the C environment, and `clear` must still end

    os.environ.__class__ = BoundEnviron
    os.environ[VISIBLE_DEVICES] = uuid


def narrow_visible_gpus(names: str) -> None:
    """Of the GPUs that this process may use, keep those that an app has named on its import.

    If it names only others, which Ray has not given to this run, all stay.
    """
    if not _NAMES_A_GPU.match(names):
        os.environ[VISIBLE_DEVICES] = ""
        return
    named = {card.uuid for card in cards_named(names)}
    if kept := [card.uuid for card in visible_cards() if card.uuid in named]:
        os.environ[VISIBLE_DEVICES] = ",".join(kept)
