"""Walking a binary protobuf's fields without parsing or copying them."""

from collections.abc import Iterator


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, at + index + 1
    return number, len(data) + 1


def fields(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The tag, start and end of each field of a protobuf message, until one is malformed."""
    while at < min(end, len(data)):
        tag, start = _varint(data, at)
        if tag < 8 or tag & 7 not in (0, 1, 2, 5):
            return
        if tag & 7 == 2:
            length, start = _varint(data, start)
            at = start + length
        else:
            at = _varint(data, start)[1] if tag & 7 == 0 else start + (8 if tag & 7 == 1 else 4)
        yield tag, start, at


def nested(number: int) -> int:
    """The tag of a string or message field."""
    return number << 3 | 2
