"""Runs stock Flower and Ray so that they reach nothing outside this machine."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path


def quiet_environment(home: Path) -> dict[str, str]:
    """Return an environment in which all telemetry and update checks are switched off."""
    # Without this file, a Ray head asks three clouds' metadata services where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        **os.environ,
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    }


@cache
def loopback_only() -> tuple[str, ...]:
    """Return a prefix that runs a command in its own network namespace, or () if not allowed."""
    ip = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    if ip and shutil.which("unshare"):
        for flags in ("-n", "-rn"):
            prefix = ("unshare", flags, "sh", "-c", '"$0" link set lo up && exec "$@"', ip)
            if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0:
                return prefix
    return ()
