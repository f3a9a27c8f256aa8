"""A document that the cluster's authority has signed, such as the roster."""

import json
from contextlib import suppress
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
        signature = b""
        with suppress(ValueError):
            signature = bytes.fromhex(self.signature)
        if not is_signed(self.text.encode(), signature, authority):
            raise ValueError("the cluster's authority has not signed it")
        if json.loads(self.text).get("format") != format_version:
            raise ValueError("a later Umbel has written it; upgrade Umbel")
        try:
            return kind.model_validate_json(self.text)
        except ValidationError:
            raise ValueError("it is another of the cluster's files, or a later Umbel's") from None
