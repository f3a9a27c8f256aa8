"""Describes what a node runs, so that nodes can check that they run the same.

Of the app's code, only hashes travel.
"""

import hashlib
import json
from functools import cached_property
from typing import Self

from umbel.cluster.options import NodeOptions
from umbel.cluster.schema import LedgerRecord
from umbel.cluster.versions import NodeVersion, own_version
from umbel.errors import InputError
from umbel.flower.app.project import Project
from umbel.flower.app.sources import source_hashes
from umbel.flower.patches.versions import format_minor, minor_of, version_on_disk
from umbel.rounds.options import DEFAULT_MOVE_ABOVE_SECONDS
from umbel.units import format_some

FORMAT_VERSION = 2
"""In format 1, the commits beside the manifest were not compressed."""

PROTOCOL = "Umbel's protocol"
"""A setting that never changes. Nodes of protocol 1 compare no versions, and this stops them."""
TARGET = "--target"
"""The one setting that --retry may change, since no round depends on it."""
_HASH_DIGITS = 16


class ClusterManifest(LedgerRecord):
    """A run's name, the hashes of its code, and its settings.

    Each setting is keyed by the name that a user knows it by, so those names are part of the stored
    format.
    """

    format: int = FORMAT_VERSION
    run: str
    sources: dict[str, str]
    flower: str = "1.42"
    """Flower's minor version. A manifest without it is of a release that ran on 1.42 alone.

    It counts as code: Flower's strategies and mods are as much a part of a run as the app's files.
    """
    shared: dict[str, str]
    """The settings that must be the same on every node."""
    rules: dict[str, str]
    """The settings that must be the same on every voter."""
    version: NodeVersion = NodeVersion()
    """The version of the node that wrote this. It is in no digest, since nodes may differ in it."""

    @classmethod
    def of(cls, options: NodeOptions) -> Self:
        """Describe what this node was told to run."""
        project = options.project
        shared = {
            "the app's name": project.name,
            "the ServerApp": project.server_app,
            "the ClientApp": project.client_app,
            **{f"the run config's {key}": value for key, value in project.run_config.items()},
            "--seed": "off" if options.seed is None else options.seed,
            PROTOCOL: "2 or later, after an upgrade of Umbel",
        }
        return cls(
            run=options.run,
            sources=source_digests(project),
            flower=flower_minor(),
            shared={name: json.dumps(v) for name, v in shared.items()},
            rules=_rules_as_typed(options),
            version=own_version(),
        )

    def migrated_for(self, ours: Self) -> Self:
        """Translate a manifest that was stored under version 1 of the protocol, to compare it.

        In version 1 the seed was 0 by default, and a `--select` that was left out meant "utility".
        Such a run goes on with today's defaults, or with its own if `ours` names those.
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
        """A hash that is equal on all nodes that may train together."""
        return _digest([self.run, self.sources, self.flower, self.shared])

    @cached_property
    def digest(self) -> str:
        """A hash that is equal on all voters that may take over from each other."""
        return _digest([self.app_digest, self.rules])

    def other_settings(self, other: Self, there: str, *, with_rules: bool = True) -> list[str]:
        """Describe each setting that differs in `other`, which is `there`, such as "on pi-1"."""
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
        """Describe Flower's version and each file of the app, where they differ in `other`."""
        ours, theirs = self.sources, other.sources
        kinds = {
            "differs from the one {}": [n for n in ours if theirs.get(n, ours[n]) != ours[n]],
            "is here and not {}": [name for name in ours if name not in theirs],
            "is {} and not here": [name for name in theirs if name not in ours],
        }
        files = [f"{name} {kind.format(there)}" for kind, names in kinds.items() for name in names]
        if self.flower == other.flower:
            return files
        return [f"Flower is {self.flower} here and {other.flower} {there}", *files]

    def differences(self, other: Self, there: str, *, with_rules: bool = True) -> str:
        """Describe the settings and the files that differ in `other`, in one phrase."""
        settings = self.other_settings(other, there, with_rules=with_rules)
        return format_some(settings + self.other_code(other, there))


def completed_run_differs(
    ours: ClusterManifest, theirs: ClusterManifest, *, with_rules: bool
) -> InputError:
    """The error for a run of this name that is complete, but had other code or settings."""
    differences = ours.differences(theirs, "in that run", with_rules=with_rules)
    return InputError(
        f'the run "{ours.run}" is complete, but {differences}; to train again, give '
        "every node --run with a new name"
    )


def source_digests(project: Project) -> dict[str, str]:
    """The hash of each of the app's Python files, as they are on disk now."""
    return {name: digest[:_HASH_DIGITS] for name, digest in source_hashes(project.directory)}


def flower_minor() -> str:
    """The minor version of the Flower that is on disk now, such as "1.42"."""
    return format_minor(minor_of(version_on_disk()))


def _rules_as_typed(options: NodeOptions) -> dict[str, str]:
    """The voters' flags that differ from their defaults, as a user would type them."""

    def time(seconds: float | str | None) -> str | None:
        return f"{seconds * 1000:g}ms" if isinstance(seconds, float) else seconds

    is_implied = options.move_above_seconds == (options.max_latency or DEFAULT_MOVE_ABOVE_SECONDS)
    flags = {
        TARGET: options.target,
        "--clients-per-round": options.clients_per_round,
        "--select": options.select != "random" and options.select,
        "--score": options.score,
        "--max-latency": time(options.max_latency),
        "--deadline": time(options.deadline),
        "--over-select": options.over_select and f"{options.over_select * 100:g}%",
        "--buffer": options.buffer,
        "--max-staleness": options.max_staleness is not None and str(options.max_staleness),
        "--move-above": not is_implied and time(options.move_above),
        "--compress": options.compress,
        "--no-screening": not options.screening and "given",
        "--no-aggregator-training": not options.aggregator_trains and "given",
    }
    return {flag: str(value) for flag, value in flags.items() if value}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_HASH_DIGITS]
