"""Keeps the passwords and tokens of a run config out of a report, which is made to be shared."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from pydantic import BaseModel

from umbel.report.runs.run import RunData

_SECRET_NAME = re.compile(
    r"(secret|password|passwd|passphrase|token|credentials?"
    r"|(api|access|auth|secret|private|wandb)[-_. ]?key)$",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^\s:/@]*+:([^\s/@]++)@")
_MIN_CHARACTERS_IN_TEXT = 6  # a shorter secret would match parts of ordinary words and numbers
_Line = TypeVar("_Line", bound=BaseModel)


def without_secrets(runs: Sequence[RunData]) -> list[RunData]:
    """Mask the secrets in the runs' settings, errors and notices.

    Masks are numbered, so that a comparison still shows whether two runs had the same secret.
    """
    secrets = dict.fromkeys(secret for run in runs for secret in _secrets(run))
    masks = {secret: f"(hidden {number})" for number, secret in enumerate(secrets, start=1)}
    return [_masked(run, masks) for run in runs] if masks else list(runs)


def _secrets(run: RunData) -> Iterator[str]:
    varied = [(name, str(value)) for name, value in run.sweep.values.items()] if run.sweep else []
    for name, value in (*run.settings.items(), *varied):
        yield from [value] if _is_secret(name, value) else _PASSWORD_IN_URL.findall(value)


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and value not in ("", "true", "false", "True", "False")


def _masked(run: RunData, masks: dict[str, str]) -> RunData:
    longest_first = sorted(masks, key=len, reverse=True)  # one secret may hold another

    def in_text(text: str) -> str:
        text = _PASSWORD_IN_URL.sub(lambda url: _with_mask(url, masks), text)
        for secret in longest_first:
            if len(secret) >= _MIN_CHARACTERS_IN_TEXT:
                text = text.replace(secret, masks[secret])
        return text

    def in_line(line: _Line, *keys: str) -> _Line:
        texts = {key: in_text(text) for key in keys if (text := getattr(line, key))}
        return line.model_copy(update=texts)

    label, varied = run.label, dict(run.sweep.values if run.sweep else {})
    for name, value in varied.items():
        if _is_secret(name, str(value)):
            varied[name] = masks[str(value)]
            label = label.replace(f"{name}={value}", f"{name}={varied[name]}")
        elif isinstance(value, str):
            varied[name] = in_text(value)

    return replace(
        run,
        label=label,
        sweep=run.sweep and run.sweep._replace(values=varied),
        settings={
            name: masks[value] if _is_secret(name, value) else in_text(value)
            for name, value in run.settings.items()
        },
        error=run.error and in_text(run.error),
        failures=[in_line(failure, "reason", "traceback") for failure in run.failures],
        notices=[in_line(notice, "text") for notice in run.notices],
    )


def _with_mask(url: re.Match[str], masks: dict[str, str]) -> str:
    return url[0].removesuffix(f"{url[1]}@") + masks.get(url[1], "(hidden)") + "@"
