"""Ways to compare a run that is killed and resumed with an unbroken one."""

from dataclasses import replace

import pytest

import umbel


def outcome(app, result):
    rounds = [replace(finished, wall_seconds=0) for finished in result.rounds]
    return result.weights_sha256, rounds, app.notes("results")[-1:], app.notes("afterwards")[-1:]


def unbroken(app, clients, **options):
    (app.path / "notes" / "unbroken").touch()
    expected = outcome(app, app.simulate(clients, **options))
    for note in (app.path / "notes").iterdir():
        note.unlink()
    return expected


def crash(app, clients, **options):
    with pytest.raises(umbel.RunError, match="killed by SIGKILL"):
        app.simulate(clients, out="run", **options)


def assert_resumes(app, clients, **options):
    """Let an app crash once, and require the outcome of an unbroken run. Returns the notices."""
    expected = unbroken(app, clients, **options)
    crash(app, clients, **options)
    assert outcome(app, app.simulate(clients, out="run", resume=True, **options)) == expected
    return app.observer.notices
