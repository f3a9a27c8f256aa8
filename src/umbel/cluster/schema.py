"""The base class and the field types of everything that a cluster stores or sends."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

MAX_NODES = 500

Name = Annotated[str, Field(max_length=64)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Amount = Annotated[float, Field(ge=0, le=1e18)]


class Record(BaseModel):
    """A frozen model that is validated whenever it is read.

    Its field names are part of the stored and wire formats, and its class name is not. A field that
    a later release has added is ignored.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    def encode(self) -> bytes:
        """The record as JSON."""
        return self.model_dump_json().encode()


class LedgerRecord(Record):
    """A record that voters write. It keeps the fields of a later release, and passes them on.

    What any node may send stays a plain `Record`, so that no node can inflate what is stored.
    """

    model_config = ConfigDict(extra="allow")


def known_fields(kind: Any, stored: Any) -> Any:
    """Drop the fields that a later release has added to a dataclass, which cannot keep them."""
    if not isinstance(stored, dict):
        return stored
    return {key: value for key, value in stored.items() if key in kind.__dataclass_fields__}
