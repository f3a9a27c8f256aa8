"""What a node runs, so that nodes can check that they agree. Only hashes of the code travel."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Self

from umbel.cluster.record import Record
from umbel.cluster.settings import Settings
from umbel.flower.project import Project
from umbel.flower.sources import source_hashes
from umbel.units import format_some

FORMAT_VERSION = 1

_HASH_DIGITS = 16


class Manifest(Record):
    """Each setting is under the name that a user knows it by."""

    format: int = FORMAT_VERSION
    run: str
    sources: dict[str, str]
    shared: dict[str, str]
    """What every node must have alike."""
    rules: dict[str, str]
    """What only the voters must."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Describe what this node was told to run."""
        project = settings.project
        shared = {
            "the app's name": project.name,
            "the ServerApp": project.server_app,
            "the ClientApp": project.client_app,
            **{f"the run config's {key}": value for key, value in project.run_config.items()},
            "--seed": settings.seed,
        }
        rules = asdict(settings.rules) | {
            "select": settings.rules.select if settings.is_select_given else None,
            "aggregator_trains": settings.aggregator_trains,
        }
        return cls(
            run=settings.run,
            sources=hashes_of(project),
            shared=_in_words(shared),
            rules=_in_words({f"--{key.replace('_', '-')}": v for key, v in rules.items()}),
        )

    @cached_property
    def app_digest(self) -> str:
        """The same on all nodes that may train together."""
        return _digest([self.run, self.sources, self.shared])

    @cached_property
    def digest(self) -> str:
        """The same on all voters that may take over from each other."""
        return _digest([self.app_digest, self.rules])

    def other_settings(self, other: Self, there: str, *, with_rules: bool = True) -> list[str]:
        """The settings in which another differs. `there` is such as "on pi-1"."""
        ours, theirs = (
            {"--run": m.run} | m.shared | (m.rules if with_rules else {}) for m in (self, other)
        )
        return [
            f"{name} is {ours.get(name, 'not given')} here and "
            f"{theirs.get(name, 'not given')} {there}"
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        ]

    def other_code(self, other: Self, there: str) -> list[str]:
        """The app's files in which another differs."""
        ours, theirs = self.sources, other.sources
        kinds = {
            "differs from the one {}": [n for n in ours if theirs.get(n, ours[n]) != ours[n]],
            "is here and not {}": [name for name in ours if name not in theirs],
            "is {} and not here": [name for name in theirs if name not in ours],
        }
        return [f"{name} {kind.format(there)}" for kind, names in kinds.items() for name in names]

    def differences(self, other: Self, there: str, *, with_rules: bool = True) -> str:
        """All that differs, in words."""
        settings = self.other_settings(other, there, with_rules=with_rules)
        return format_some(settings + self.other_code(other, there))


def hashes_of(project: Project) -> dict[str, str]:
    """Those of the app's Python files, as they are now."""
    return {name: digest[:_HASH_DIGITS] for name, digest in source_hashes(project.directory)}


def _in_words(values: Mapping[str, object]) -> dict[str, str]:
    return {name: json.dumps(value) for name, value in values.items() if value is not None}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_HASH_DIGITS]
