"""Finds the installed etcd, and asks it which of the flags that vary between versions it has."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping

from umbel.errors import InputError

_MIN_MINOR = 4
_GO_ARCH = {"aarch64": "arm64", "armv7l": "arm", "armv6l": "arm", "armv8l": "arm", "i686": "386"}
_UNKNOWN_FLAG = re.compile(r"flag provided but not defined: -+(\S+)")
_EXPERIMENTAL = "experimental-"
_VARYING_FLAGS = {
    # Know a peer by its certificate alone: its address may be a router's or a tunnel's.
    "peer-skip-client-san-verification": "true",
    # etcd keeps as many log entries in memory as these two add up to. In 3.4, the second is 5,000.
    "snapshot-count": 250,
    "snapshot-catchup-entries": 1000,
    "max-snapshots": 2,  # gone in 3.8
    "logger": "zap",  # the only one since 3.5
}
"""Each is given under this name, or else with `experimental-` before it, or else not at all."""
_ADVICE = (
    "install it, as with `sudo apt-get install etcd-server`, or set etcd_program in node.toml. "
    "Nodes on one machine can do without: `umbel cluster init --ledger sqlite`"
)


class EtcdProgram:
    """Any etcd from 3.4 to the last 3.x. `name` is a path, or a name on the PATH."""

    def __init__(self, name: str) -> None:
        if not (path := shutil.which(os.path.expanduser(name))):  # noqa: PTH111
            raise InputError(f'a voter needs etcd, and there is no program "{name}"; {_ADVICE}')
        self._path = path
        self._own_flags = dict(_VARYING_FLAGS)
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith("ETCD_") or name.lower().endswith("_proxy"))
        } | {
            "ETCD_UNSUPPORTED_ARCH": _GO_ARCH.get(platform.machine(), ""),
            "GOMAXPROCS": "1",  # Go's idle threads spin, and the cores are needed for training
            "GOGC": "30",  # by default, Go's heap grows to twice what it holds
        }
        found = re.search(r"etcd Version: (3\.(\d+)\S*)", self._drop_unknown_flags())
        if not found or int(found[2]) < _MIN_MINOR:
            raise InputError(f"{path} is not etcd 3.{_MIN_MINOR} or a later 3.x; {_ADVICE}")
        self.version = found[1]

    def command(self, flags: Mapping[str, object]) -> list[str]:
        """The command line with `flags`, which every version must have."""
        return [self._path, *(f"--{k}={v}" for k, v in {**self._own_flags, **flags}.items())]

    def _drop_unknown_flags(self) -> str:
        """Run `etcd --version` until it accepts the flags, and return what it prints then."""
        while True:
            try:
                done = subprocess.run(
                    self.command({"version": "true"}), capture_output=True, env=self.environment
                )
            except OSError as error:
                raise InputError(f"cannot run {self._path}: {error.strerror}; {_ADVICE}") from None
            output = (done.stdout + done.stderr).decode(errors="replace")
            if not (unknown := _UNKNOWN_FLAG.search(output)) or unknown[1] not in self._own_flags:
                return output
            value = self._own_flags.pop(unknown[1])
            if unknown[1] in _VARYING_FLAGS:
                self._own_flags[_EXPERIMENTAL + unknown[1]] = value
