"""An order: the operator's word on which run the standing nodes take part in.

Each order is complete in itself, so a node that has missed several needs only the last.
"""

from typing import Annotated

from pydantic import AfterValidator, ConfigDict

from umbel.cluster.membership.addresses import read_name
from umbel.cluster.membership.node_folder import NodeFolder
from umbel.cluster.membership.signed import SignedDocument
from umbel.cluster.schema import Count, Record
from umbel.errors import InputError
from umbel.files import CREDENTIAL, read_text
from umbel.flower.app.project import RunConfig
from umbel.runs.disk import sync_directory, write_atomically

FORMAT_VERSION = 1
ORDER_FILE = "order.json"

RunName = Annotated[str, AfterValidator(lambda name: read_name(name, "the run's name"))]


class RecordWithConfig(Record):
    """A record with a run config, in which `inf` and `nan` are values like any other."""

    model_config = ConfigDict(ser_json_inf_nan="constants")


class ExtensionTerms(RecordWithConfig):
    """What an order to extend a run adds to one that starts it."""

    ended_epoch: Count
    """The epoch of the ending that no longer holds."""
    round: Count
    """The round after which the run goes on, which is the last that has a checkpoint."""
    first_config: RunConfig
    """The whole run config before any extension. Clients keep their replies under it."""
    is_privacy_confirmed: bool


class RunOrder(RecordWithConfig):
    """Starts a run, or extends it. Of all orders with one number, the ledger accepts the first."""

    format: int = FORMAT_VERSION
    number: Count
    run: RunName
    run_config: RunConfig
    """The changes to the app's defaults. They replace those of a node's command line."""
    extension: ExtensionTerms | None = None
    is_forced: bool = False


class SignedOrder(SignedDocument):
    """An order with its signature."""

    def open(self, authority: bytes) -> RunOrder:
        """Check the signature and parse the order. Raises `ValueError`, with the cause, if not."""
        return self._open(authority, RunOrder, FORMAT_VERSION)


class OrderFile:
    """The newest order that a node has seen, which it keeps in its folder."""

    def __init__(self, folder: NodeFolder) -> None:
        self.signed: SignedOrder | None = None
        self.order: RunOrder | None = None
        self._path, self._authority = folder.path / ORDER_FILE, folder.credentials.authority
        if self._path.exists():
            try:
                self.signed = SignedOrder.model_validate_json(read_text(self._path, CREDENTIAL))
                self.order = self.signed.open(self._authority)
            except ValueError as error:
                raise InputError(
                    f"cannot use {self._path}: {error if self.signed else 'it is damaged'}; if you "
                    "delete it, the node gets the order from a voter"
                ) from None

    @property
    def number(self) -> int:
        """The order's number, or 0 if there has been none."""
        return self.order.number if self.order else 0

    def adopt(self, signed: SignedOrder) -> bool:
        """Store an order if it is newer, and say so. Raises `ValueError` for a bad signature."""
        if signed == self.signed or (order := signed.open(self._authority)).number <= self.number:
            return False
        write_atomically(self._path, [signed.encode()])
        sync_directory(self._path.parent)
        self.signed, self.order = signed, order
        return True
