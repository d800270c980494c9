"""The little of protobuf's wire format that it takes to tell and to mend an HLO proto."""

from collections.abc import Iterator
from typing import NamedTuple

# Fields of `HloModuleProto`. `HloProto` holds one as its first field, and `HloSnapshot` that.
_NAME, _COMPUTATIONS = 1, 3
_SPMD_SHARDINGS = (12, 14)
_WRAPPERS = 2
# The kinds of value, and the sizes of those that have a fixed one.
_VARINT, _NESTED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class _Field(NamedTuple):
    """A string or a message. `whole` has its tag and its length before the `contents`."""

    number: int
    contents: memoryview
    whole: memoryview


def module_proto(data: bytes) -> bytes | None:
    """The `HloModuleProto` that `data` is or holds, if it has the outline of one."""
    message = memoryview(data)
    for _ in range(_WRAPPERS + 1):
        fields = _by_number(message)
        if _NAME not in fields:
            break
        # A wrapper has a field 3 as well, so a module is told by its first being a name.
        if _COMPUTATIONS in fields and _NAME not in _by_number(fields[_NAME]):
            return bytes(message)
        message = fields[_NAME]
    return None


def with_shardings_of(original: bytes, proto: bytes) -> bytes:
    """`proto`, with what the partitioner noted of the original's arguments and results.

    HLO text has no place for that. Appending a field to a message sets it.
    """
    kept = (each.whole for each in _fields(memoryview(original)) if each.number in _SPMD_SHARDINGS)
    return b"".join([proto, *kept])


def _by_number(message: memoryview) -> dict[int, memoryview]:
    """Those of a message that begins with its field 1; empty for other data."""
    try:
        begins_well = message[0] == _NAME << 3 | _NESTED
        return {each.number: each.contents for each in _fields(message)} if begins_well else {}
    except LookupError:
        return {}


def _fields(message: memoryview) -> Iterator[_Field]:
    """Raises `LookupError` if it is not a message."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = message[position], position + 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise IndexError

    while position < len(message):
        start = position
        number, kind = divmod(varint(), 8)
        size = varint() if kind in (_VARINT, _NESTED) else _FIXED_SIZES[kind]
        end = position if kind == _VARINT else position + size
        if end > len(message):
            raise IndexError
        if kind == _NESTED:
            yield _Field(number, message[position:end], message[start:end])
        position = end
