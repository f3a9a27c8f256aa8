"""Counts the fields of a protobuf message without parsing it.

Two bytes of a file can hold a nested message that takes 150 bytes once parsed, and the parser has
no limit on their number.
"""

from typing import Any

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def has_more_fields(content: bytes, descriptor: Any, limit: int) -> bool:
    """Whether it has more than `limit`, with those of nested messages. An array counts as one.

    Damage ends the count, and is left for the parser to report.
    """
    open_messages, place = [(descriptor, len(content))], 0
    for _ in range(limit + 1):
        while open_messages and place >= open_messages[-1][1]:
            open_messages.pop()
        if not open_messages:
            return False
        tag, place = _varint(content, place)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, place = _varint(content, place)
        elif wire_type == _LENGTH_DELIMITED:
            length, place = _varint(content, place)
            field = open_messages[-1][0].fields_by_number.get(number % 2**29)
            if field and field.message_type:
                open_messages.append((field.message_type, min(place + length, len(content))))
            else:
                place += length
        elif wire_type in _FIXED_BYTES:
            place += _FIXED_BYTES[wire_type]
        else:
            return False
    return True


def _varint(content: bytes, place: int) -> tuple[int, int]:
    """The number that begins at `place`, and where it ends."""
    value = 0
    for index, byte in enumerate(content[place : place + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, place + index + 1
    return 0, len(content)
