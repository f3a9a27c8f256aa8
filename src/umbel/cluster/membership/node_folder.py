"""A node's folder. docs/cluster-files.md describes the format."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from umbel.cluster.membership.addresses import Address, read_address
from umbel.cluster.membership.certificates import Credentials, serial_of
from umbel.cluster.membership.roster import Member, Roster, SignedRoster
from umbel.errors import InputError
from umbel.files import CREDENTIAL, read_text
from umbel.formats import check_format, read_toml
from umbel.runs.disk import PARTIAL_SUFFIX, sync_directory, write_atomically, writing
from umbel.units import format_some, parse_text
from umbel.validation import Bytes, InputModel, Text, parsed_by, validate

FORMAT_VERSION = 1
SETTINGS = "node.toml"
ROSTER = "roster.json"
NODE_FILES = ("ca.crt", "node.crt", "node.key")
LEDGER_FILES = ("ledger-ca.crt", "ledger.crt", "ledger.key")
_COPY_AGAIN = "copy all files again from where `umbel cluster init`, `add` or `renew` wrote them"


def read_endpoints(value: Any, name: str) -> tuple[str, ...]:
    """Parse and check the URLs of an etcd that the user runs."""
    endpoints = []
    for item in value if isinstance(value, list | tuple) else [value]:
        for url in parse_text(item, name).split(","):
            scheme, _, rest = url.strip().rstrip("/").rpartition("://")
            address = read_address(rest, name)
            if scheme != "https" and not (scheme == "http" and address.is_loopback):
                raise InputError(
                    f'{name} is "{url}"; give https://HOST:PORT, since plain http is only allowed '
                    "on loopback"
                )
            endpoints.append(f"{scheme}://{address}")
    return tuple(endpoints)


class NodeSettings(InputModel):
    """The contents of `node.toml`, which may differ from node to node."""

    format: int
    listen: Annotated[Address | None, parsed_by(read_address)] = None
    message_limit_bytes: Bytes = Field(4 * 10**9, alias="message_limit")
    etcd_program: Text = "etcd"
    etcd_endpoints: Annotated[tuple[str, ...], parsed_by(read_endpoints)] = ()
    sqlite_file: Text = ""


class NodeFolder:
    """A node's settings, its credentials, and the newest roster that it has seen."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.settings = _read_settings(path)
        self.credentials = Credentials(
            *(read_text(path / name, CREDENTIAL).encode() for name in NODE_FILES)
        )
        try:
            self._serial = serial_of(self.credentials)
        except (ValueError, TypeError):
            raise InputError(
                f"{', '.join(NODE_FILES)} in {path} are damaged, or do not belong together; "
                f"{_COPY_AGAIN}"
            ) from None
        self.signed_roster, self.roster = read_roster(path / ROSTER, self.credentials.authority)
        everyone = (*self.roster.members, *self.roster.shut_out)
        if not (me := next((m for m in everyone if m.serial == self._serial), None)):
            raise InputError(f"{path / ROSTER} does not list this node; copy the folder again")
        self.me: Member = me

    @property
    def why_shut_out(self) -> str | None:
        """For the user: why this node's key no longer works, or None if it does."""
        return self.roster.why_shut_out(self.me)

    @property
    def listen(self) -> Address | None:
        """The address on which this node listens, or None if it only dials out."""
        if not self.me.address:
            return None
        return (self.settings.listen or self.me.address).to_listen_on()

    def adopt(self, signed: SignedRoster) -> bool:
        """Store a roster if it is newer, and say so. Raises `ValueError` for a bad signature."""
        roster = signed.open(self.credentials.authority)
        if roster.version <= self.roster.version:
            return False
        write_atomically(self.path / ROSTER, [signed.encode()])
        self.signed_roster, self.roster = signed, roster
        return True

    def check_etcd_key(self) -> None:
        """Refuse a key for Umbel's own etcd that is not of the same renewal as the node's key."""
        files = (read_text(self.path / name, CREDENTIAL).encode() for name in LEDGER_FILES)
        with suppress(ValueError, TypeError):
            if serial_of(Credentials(*files)) == self._serial:
                return
        raise InputError(
            f"{', '.join(LEDGER_FILES)} in {self.path} are damaged, or do not belong with "
            f"node.crt; {_COPY_AGAIN}"
        )

    def make_keys_private(self) -> list[str]:
        """Give the keys mode 600, which a copy may have lost. Names those that were exposed."""
        exposed = [key for key in self.path.glob("*.key") if key.stat().st_mode & 0o077]
        for key in exposed:
            with suppress(OSError):
                key.chmod(0o600)
            if key.stat().st_mode & 0o077:
                raise InputError(f"other users can read {key}; make it yours, with mode 600")
        return [key.name for key in exposed]


def read_roster(file: Path, authority: bytes) -> tuple[SignedRoster, Roster]:
    """Read a stored roster, and check its signature."""
    try:
        signed = SignedRoster.model_validate_json(read_text(file, CREDENTIAL))
        return signed, signed.open(authority)
    except ValidationError:
        raise InputError(f"{file} is damaged; copy it from any other node's folder") from None
    except ValueError as error:
        raise InputError(f"cannot use {file}: {error}") from None


def write_private(directory: Path, files: Mapping[str, bytes]) -> None:
    """Make a new folder of files that only their owner can read."""
    with writing(directory):
        directory.mkdir(mode=0o700)
        for name, data in files.items():
            with open(directory / name, "xb", opener=lambda p, f: os.open(p, f, 0o600)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        sync_directory(directory)


def replace_private(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace those of a folder's files that differ, each atomically and for its owner alone."""
    staging = directory / f"renewal{PARTIAL_SUFFIX}"
    shutil.rmtree(staging, ignore_errors=True)
    write_private(staging, files)
    with writing(directory):
        for name, data in files.items():
            if not ((file := directory / name).is_file() and file.read_bytes() == data):
                (staging / name).replace(file)
        shutil.rmtree(staging)
    sync_directory(directory)


def _read_settings(path: Path) -> NodeSettings:
    file = path / SETTINGS
    if not file.is_file():
        nodes = sorted(str(found.parent) for found in path.glob(f"*/{SETTINGS}"))
        raise InputError(
            f"{path} is not a node's folder; give one of {format_some(nodes)}"
            if nodes
            else f"{path} has no {SETTINGS}; give a folder that `umbel cluster init` wrote"
        )
    table = read_toml(file)
    check_format(table.get("format", 1), FORMAT_VERSION, file)
    return validate(NodeSettings, table, file)
