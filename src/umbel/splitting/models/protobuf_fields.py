"""Counts the fields of a protobuf message without parsing it.

Two bytes of a file can hold a nested message that takes 150 bytes once parsed, and the parser has
no limit on their number.
"""

from typing import Any

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def has_more_fields(content: bytes, descriptor: Any, limit: int) -> bool:
    """Return whether the message has more than `limit` fields, nested messages included.

    A packed array counts as one field. Counting stops at damaged data, which is left for the parser
    to report.
    """
    open_messages, offset = [(descriptor, len(content))], 0
    for _ in range(limit + 1):
        while open_messages and offset >= open_messages[-1][1]:
            open_messages.pop()
        if not open_messages:
            return False
        tag, offset = _varint(content, offset)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, offset = _varint(content, offset)
        elif wire_type == _LENGTH_DELIMITED:
            length, offset = _varint(content, offset)
            field = open_messages[-1][0].fields_by_number.get(number % 2**29)
            if field and field.message_type:
                open_messages.append((field.message_type, min(offset + length, len(content))))
            else:
                offset += length
        elif wire_type in _FIXED_BYTES:
            offset += _FIXED_BYTES[wire_type]
        else:
            return False
    return True


def _varint(content: bytes, offset: int) -> tuple[int, int]:
    """Decode the varint that begins at `offset`. Returns its value and the offset after it."""
    value = 0
    for index, byte in enumerate(content[offset : offset + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, offset + index + 1
    return 0, len(content)
