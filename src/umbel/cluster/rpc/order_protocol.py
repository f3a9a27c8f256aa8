"""The RPCs that only a standing node answers. `protocol.py` has the others, and the conventions."""

from umbel.cluster.rpc.protocol import Access, EmptyMessage, RpcMethod
from umbel.cluster.schema import Count, Name, Record
from umbel.cluster.state.order import RecordWithConfig, SignedOrder
from umbel.cluster.state.records import RunEnding
from umbel.cluster.versions import NodeVersion
from umbel.flower.app.project import RunConfig


class StandingReport(RecordWithConfig):
    """What a standing node runs. The operator's command makes the next order from it."""

    order: SignedOrder | None
    """The newest order that the node has."""
    follows: Count
    """The number of the order that the other fields describe."""
    run: Name
    run_config: RunConfig
    overrides: RunConfig
    """The part of `run_config` that replaces the app's defaults."""
    command_line_overrides: RunConfig
    ending: RunEnding | None
    loop_round: Count
    """On a voter, the last round that has a checkpoint."""
    fault: str | None
    """Why the node cannot take part in the run."""
    is_private: bool
    """Whether any node is known to have seen differential privacy in the run."""
    heard: tuple[Name, ...]
    version: NodeVersion


class OrderReceipt(Record):
    """A voter's answer to a new order. Without a `refusal`, the order is in the ledger."""

    refusal: str | None = None
    lacks_confirmation: bool = False
    """Whether the refusal is only that the run uses differential privacy."""
    rounds: Count | None = None
    """For an extension, how many rounds the app's last loop now asks for, if that was checked."""


# The operator is no member. An order carries its own signature.
STANDING = RpcMethod("Standing", EmptyMessage, StandingReport, Access.ANYONE)
PLACE_ORDER = RpcMethod("PlaceOrder", SignedOrder, OrderReceipt, Access.ANYONE)
