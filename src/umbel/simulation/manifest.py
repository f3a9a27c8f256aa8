"""What a run records of its app and its settings, and whether a resumed one is the same run."""

import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from umbel.flower.app.sources import source_hashes
from umbel.runs.folder import to_json
from umbel.simulation.settings import SimulationSettings

_DECISIVE = ("clients", "seed", "threads", "example_time")
_ABSENT = object()


def describe(settings: SimulationSettings) -> dict[str, Any]:
    """The manifest of a run, as it reads back from JSON."""
    from importlib.metadata import version

    fields = asdict(replace(settings, fleet=None))
    del fields["resume"], fields["clients_a_round"]
    fields["fleet"] = settings.fleet and settings.fleet.source
    manifest = {
        "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "versions": {name: version(name) for name in ("umbel", "flwr")},
        "app": fields.pop("project") | {"sources": dict(source_hashes(settings.project.directory))},
        "settings": fields,
        "fleet": settings.fleet and settings.fleet.description(),
        "names": settings.fleet.names if settings.fleet and settings.fleet.table_names else None,
    }
    return json.loads(to_json(manifest))  # type: ignore[no-any-return]


def changed_settings(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The differences that would change a run's result, in words."""
    before, after = _decisive(then), _decisive(now)
    if (before["--fleet"] is None) != (after["--fleet"] is None):
        before["--fleet"], after["--fleet"] = (m["settings"]["fleet"] for m in (then, now))
    return list(_differences("", before, after))


def changed_sources(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The app's files that have changed or gone. A new one counts only if an old one imports it."""
    present = now["app"]["sources"]
    return [name for name, digest in then["app"]["sources"].items() if present.get(name) != digest]


def _decisive(manifest: Mapping[str, Any]) -> dict[str, object]:
    app, settings = manifest["app"], manifest["settings"]
    flags = {key: settings[key] for key in _DECISIVE} | settings["rules"]
    flags["no_batching"] = None if settings.get("batching", True) else True
    return {
        "the app's": {key: app[key] for key in ("name", "server_app", "client_app")},
        "the run config's": app["run_config"],
        **{f"--{key.replace('_', '-')}": value for key, value in flags.items()},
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
    elif before != after or type(before) is not type(after):
        yield f"{name.strip()} was {_show(before)} and is now {_show(after)}"


def _show(value: object) -> str:
    if value is None or value is _ABSENT:
        return "not given"
    return "given" if isinstance(value, dict) else json.dumps(value, ensure_ascii=False)
