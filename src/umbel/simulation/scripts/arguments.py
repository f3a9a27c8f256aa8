"""Records a script's arguments as keys and values, so that runs can be compared and extended."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from umbel.flower.app.project import RunConfig, Value


def present_arguments(words: Sequence[str]) -> RunConfig:
    """The script's arguments or, within a job of Hydra's, that job's own."""
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if hydra and hydra.initialized():
        config = hydra.get()
        words = [f"--config-name={config.job.config_name}", *config.overrides.task]
    recorded: RunConfig = {}
    for place, (key, text) in enumerate(_pairs(words), 1):
        recorded[f"{key} {place}" if key in recorded else key] = _value_of(text)
    return recorded


def _pairs(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pair up `key=value`, `--key value`, `--switch` and words that stand alone."""
    rest = list(reversed(words))
    while rest:
        key, equals, text = (word := rest.pop()).partition("=")
        if equals:
            yield key, text
        elif not word.startswith("-"):
            yield "argument", word
        else:
            yield word, rest.pop() if rest and not rest[-1].startswith("-") else "given"


def _value_of(text: str) -> Value:
    with suppress(ValueError):
        if str(number := int(text)) == text:
            return number
    return text
