"""Joins a Ray cluster, or starts a private one."""

import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from umbel.errors import InputError, RunError
from umbel.flower.patches.versions import format_minor, minor_of
from umbel.profiling.cards import visible_cards

_OLDEST_RAY = (2, 55)
_CONNECT_SECONDS = 5.0
_PRIVATE_ADDRESS = "UMBEL_PRIVATE_RAY"
_LONGEST_TEMPORARY_PATH = 24  # Ray's sockets lie far below it, and their paths have 107 bytes


@contextmanager
def connected(address: str | None, cores: int) -> Iterator[dict[str, str]]:
    """Connect as Ray's driver. Yields the environment variables that workers need from here."""
    _refuse_old_ray()
    with ExitStack() as stack:
        environment = {key: os.environ[key] for key in ("PYTHONHASHSEED",) if key in os.environ}
        if address:
            _join(address)
        elif shared := os.environ.get(_PRIVATE_ADDRESS):
            environment["HOME"] = str(Path.home())
            _join(shared)
        else:
            parent = tempfile.gettempdir()
            parent = parent if len(os.fsencode(parent)) <= _LONGEST_TEMPORARY_PATH else "/tmp"
            folder = tempfile.TemporaryDirectory(None, "umbel", parent, ignore_cleanup_errors=True)
            environment["HOME"] = str(Path.home())
            _start_private(Path(stack.enter_context(folder)), cores)
        import ray

        stack.callback(ray.shutdown)
        yield environment


def variables_to_join() -> dict[str, str]:
    """The variables with which other engines use this private cluster, and start none."""
    import ray

    names = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN")
    address = ray.get_runtime_context().gcs_address
    return {_PRIVATE_ADDRESS: address} | {name: os.environ[name] for name in names}


def _refuse_old_ray() -> None:
    """An old Flower's extra `simulation` brings a Ray that would ignore the cluster's secret."""
    from importlib.metadata import version

    if minor_of(installed := version("ray")) < _OLDEST_RAY:
        raise InputError(
            f"Umbel needs Ray {format_minor(_OLDEST_RAY)}, and this is Ray {installed}; leave out "
            'Ray, or in Umbel\'s source folder, run: pip install ".[ray]"'
        )


def _join(address: str) -> None:
    if address != "auto":
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:  # Ray itself would try for minutes
            raise InputError(
                f"--ray-address is {address}, where nothing answers ({error}); give the address "
                "that `ray start --head` printed"
            ) from None
    try:
        _init(address=address)
    except Exception as error:
        raise InputError(
            f"cannot join the Ray cluster at {address}: {str(error).strip()}\n"
            "Run Umbel on one of the cluster's machines, with the same Ray and Python."
        ) from None


def _start_private(folder: Path, cores: int) -> None:
    """Start a cluster that listens on loopback, needs this run's secret, and reports nothing."""
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    # Without this file in its home, a head asks three clouds' metadata services where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home, os.environ["HOME"] = str(Path.home()), str(folder)
    try:
        _init(
            address="local",
            num_cpus=cores,
            num_gpus=len(visible_cards()) or None,
            include_dashboard=False,
            _temp_dir=str(folder),
        )
    except Exception as error:
        raise RunError(f"cannot start Ray: {error}") from None
    finally:
        os.environ["HOME"] = home


def _init(**options: Any) -> None:
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # or it warns at each start
    # Below `uv run`, Ray would upload the working directory and rebuild the environment from it.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
