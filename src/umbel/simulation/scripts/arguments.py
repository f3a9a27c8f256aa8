"""Records a script's arguments as keys and values, so that runs can be compared and extended."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from umbel.flower.app.project import RunConfig, Value


def present_arguments(words: Sequence[str]) -> RunConfig:
    """The script's arguments or, within a job of Hydra's, that job's config."""
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if hydra and hydra.initialized():
        job, omega = hydra.get(), sys.modules["omegaconf"].OmegaConf
        if (file := Path(job.runtime.output_dir, job.output_subdir or "", "config.yaml")).is_file():
            return dict(_leaves("", omega.to_container(omega.load(file))))
        words = [f"--config-name={job.job.config_name}", *job.overrides.task]
    recorded: RunConfig = {}
    for place, (key, text) in enumerate(_pairs(words), 1):
        recorded[f"{key} {place}" if key in recorded else key] = _value_of(text)
    return recorded


def _leaves(key: str, value: object) -> Iterator[tuple[str, Value]]:
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _leaves(f"{key}.{name}" if key else str(name), part)
    else:
        yield key, value if isinstance(value, Value) else str(value)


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
