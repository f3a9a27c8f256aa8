"""A document that the cluster's authority has signed, such as the roster."""

from typing import Self, TypeVar

from pydantic import ValidationError

from umbel.cluster.membership.certificates import Authority, is_signed
from umbel.cluster.schema import Record

_R = TypeVar("_R", bound=Record)


class SignedDocument(Record):
    """A record's JSON with its signature, as it is stored and sent."""

    text: str
    signature: str

    @classmethod
    def of(cls, record: Record, authority: Authority) -> Self:
        """Sign a record."""
        text = record.model_dump_json()
        return cls(text=text, signature=authority.sign(text.encode()).hex())

    def _open(self, authority: bytes, kind: type[_R], format_version: int) -> _R:
        """Check the signature and parse the text. Raises `ValueError`, with the cause, if not."""
        if not is_signed(self.text.encode(), bytes.fromhex(self.signature), authority):
            raise ValueError("the cluster's authority has not signed it")
        try:
            record = kind.model_validate_json(self.text)
            if getattr(record, "format", None) == format_version:
                return record
        except ValidationError:
            pass
        raise ValueError("a later Umbel has written it; upgrade Umbel")
