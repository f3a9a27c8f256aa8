"""Writes a run's manifest, `run.json`, and compares it with that of a run that is to be resumed."""

import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from umbel.flower.app.sources import source_hashes
from umbel.flower.patches.versions import minor_of
from umbel.options import declared_options
from umbel.rounds.options import RoundOptions
from umbel.runs.extension import may_ask_for_more_rounds
from umbel.runs.folder import to_json
from umbel.simulation.options import SimulationOptions
from umbel.simulation.settings import SimulationSettings

# The options that `run.json` has under another key, and with None those that it has elsewhere or
# not at all. The options of rounds stand together under "rules".
_KEYS = {
    **{name: f"{name}_bytes" for name in ("client_memory", "vram", "client_vram")},
    **dict.fromkeys(["run_config", "memory", "unit", "out", "resume", "force"]),
    **dict.fromkeys(option.name for option in declared_options(RoundOptions)),
}
_ABSENT = object()


def manifest_of(settings: SimulationSettings) -> dict[str, Any]:
    """The manifest of a run, as it reads back from JSON."""
    from importlib.metadata import version

    project, sources = settings.project, settings.sources
    app = asdict(project) | {
        "run_config": project.run_config | (settings.arguments or {}),
        "sources": dict(source_hashes(project.directory) if sources is None else sources),
    }
    manifest = {
        "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "versions": {name: version(name) for name in ("umbel", "flwr")},
        "folds": True,
        "app": app,
        "settings": _recorded_settings(settings),
        "fleet": settings.fleet and settings.fleet.description(),
        "names": settings.fleet.names if settings.fleet and settings.fleet.table_names else None,
    }
    return json.loads(to_json(manifest))  # type: ignore[no-any-return]


def _recorded_settings(settings: SimulationSettings) -> dict[str, object]:
    options = settings.options
    names = [option.name for option in declared_options(SimulationOptions)]
    return {key: getattr(options, name) for name in names if (key := _KEYS.get(name, name))} | {
        "clients": settings.clients,
        "cores": settings.cores,
        "memory_bytes": settings.memory_bytes,
        "memory_is_given": options.memory is not None,
        "backend": "ray" if options.uses_ray else "local",
        "fleet": settings.fleet and settings.fleet.source,
        "rules": options.round_settings(),
        "target": options.target,
    }


def changed_settings(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The differences that would change a run's result, in words."""
    before, after = _decisive(then), _decisive(now)
    if (before["--fleet"] is None) != (after["--fleet"] is None):
        before["--fleet"], after["--fleet"] = (m["settings"]["fleet"] for m in (then, now))
    return list(_differences("", before, after))


def may_add_rounds(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether the run config has changed in a way that could ask for more rounds."""
    return may_ask_for_more_rounds(then["app"]["run_config"], now["app"]["run_config"])


def continued_manifest(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest of a run that goes on, with its present run config and target."""
    app = {key: now["app"][key] for key in ("run_config", "overrides") if key in now["app"]}
    has_new_config = app["run_config"] != then["app"]["run_config"]
    target = now["settings"]["target"]
    has_new_target = target != then["settings"].get("target")
    return {
        **then,
        "app": then["app"] | (app if has_new_config else {}),
        "settings": then["settings"] | ({"target": target} if has_new_target else {}),
    }


def changed_sources(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The app's files that have changed or gone. A new file can matter only through one of them."""
    present = now["app"]["sources"]
    return [name for name, digest in then["app"]["sources"].items() if present.get(name) != digest]


def changed_flower(then: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[str, str] | None:
    """Flower's version then and now, if they differ by more than a patch release."""
    before, after = then["versions"]["flwr"], now["versions"]["flwr"]
    return (before, after) if minor_of(before) != minor_of(after) else None


def _decisive(manifest: Mapping[str, Any]) -> dict[str, object]:
    """The parts of a manifest that decide the result, under the names that the user knows."""
    app, settings = manifest["app"], manifest["settings"]
    flags = {f"--{key.replace('_', '-')}": value for key, value in settings["rules"].items()}
    for option in declared_options(SimulationOptions):
        if option.affects_result:
            value = settings.get(option.name, option.default)  # the run may be older than it
            flags[option.flag] = (not value or None) if option.default is True else value
    return {
        "the app's": {key: app[key] for key in ("name", "server_app", "client_app")},
        "the run config's": app["run_config"],
        **flags,
        "--fleet": manifest["fleet"],
    }


def _differences(name: str, before: object, after: object) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        if list(before) != list(after) and before.keys() == after.keys() and "device" in name:
            yield f"the order of {name.strip()} has changed"
        for key in before | after:
            yield from _differences(
                f"{name} {key}", before.get(key, _ABSENT), after.get(key, _ABSENT)
            )
    elif name.endswith("latency_sha256") and before != after:
        yield "the fleet's latency table has changed"
    elif name.endswith("trace_sha256") and before != after:
        yield f"the trace of {name.strip().removesuffix(' schedule trace_sha256')} has changed"
    elif before != after or type(before) is not type(after):
        yield f"{name.strip()} was {_show(before)} and is now {_show(after)}"


def _show(value: object) -> str:
    if value is None or value is _ABSENT:
        return "not given"
    return "given" if isinstance(value, dict) else json.dumps(value, ensure_ascii=False)
