"""What a node runs, so that nodes can check that they agree. Only hashes of the code travel."""

import hashlib
import json
import math
from functools import cached_property
from typing import Self

from umbel.cluster.options import NodeOptions
from umbel.cluster.schema import Record
from umbel.flower.app.project import Project
from umbel.flower.app.sources import source_hashes
from umbel.rounds.options import Rules
from umbel.units import format_some

FORMAT_VERSION = 1
PROTOCOL_VERSION = 2
"""Nodes of version 1 answer a repeated round a second time, so they cannot take part."""

PROTOCOL = "Umbel's protocol"
_HASH_DIGITS = 16


class ClusterManifest(Record):
    """Each setting is under the name that a user knows it by. The words are in the format."""

    format: int = FORMAT_VERSION
    run: str
    sources: dict[str, str]
    shared: dict[str, str]
    """What every node must have alike."""
    rules: dict[str, str]
    """What only the voters must."""

    @classmethod
    def of(cls, settings: NodeOptions) -> Self:
        """Describe what this node was told to run."""
        project = settings.project
        shared = {
            "the app's name": project.name,
            "the ServerApp": project.server_app,
            "the ClientApp": project.client_app,
            **{f"the run config's {key}": value for key, value in project.run_config.items()},
            "--seed": "off" if settings.seed is None else settings.seed,
            PROTOCOL: PROTOCOL_VERSION,
        }
        return cls(
            run=settings.run,
            sources=source_digests(project),
            shared={name: json.dumps(v) for name, v in shared.items()},
            rules=_rules_as_typed(settings),
        )

    def migrated_for(self, ours: Self) -> Self:
        """A stored manifest, as a node that is started with the same command describes the run now.

        Version 1 of the protocol had the seed 0 by default, and did not record a `--select` that
        was left out. Its run goes on with today's defaults, or with its own if those are given.
        """
        if PROTOCOL in self.shared:
            return self
        shared, rules = self.shared | {PROTOCOL: ours.shared[PROTOCOL]}, dict(self.rules)
        if shared.get("--seed") == "0" and ours.shared["--seed"] == json.dumps("off"):
            shared["--seed"] = ours.shared["--seed"]
        if rules.get("--select") == "random":
            del rules["--select"]
        elif "--select" not in rules and ours.rules.get("--select") == "utility":
            rules["--select"] = "utility"
        return type(self)(run=self.run, sources=self.sources, shared=shared, rules=rules)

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


def source_digests(project: Project) -> dict[str, str]:
    """Those of the app's Python files, as they are now."""
    return {name: digest[:_HASH_DIGITS] for name, digest in source_hashes(project.directory)}


def _rules_as_typed(settings: NodeOptions) -> dict[str, str]:
    def time(seconds: float | str | None) -> str | None:
        return f"{seconds * 1000:g}ms" if isinstance(seconds, float) else seconds

    rules = settings.rules
    is_implied = rules.move_above == (rules.max_latency or Rules().move_above)
    flags = {
        "--select": rules.select != "random" and rules.select,
        "--score": rules.score,
        "--max-latency": time(rules.max_latency),
        "--deadline": time(rules.deadline),
        "--over-select": rules.over_select and f"{rules.over_select * 100:g}%",
        "--move-above": not is_implied
        and time("never" if rules.move_above == math.inf else rules.move_above),
        "--no-screening": not rules.screening and "given",
        "--no-aggregator-training": not settings.aggregator_trains and "given",
    }
    return {flag: str(value) for flag, value in flags.items() if value}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_HASH_DIGITS]
