"""Kernel helpers that encode task attributes (`tasktap.schemas.attributes`) and subtask attribute tables.

A subtask attribute table passes through the ring as the text of the task's type. It is therefore stored,
queued and replayed with the registration at no cost to other tasks, and a repeated collective sends it only
once:

    | 0, 255 | u16 type size | u8 shared size | type | shared fields | one word per subtask id |

The shared fields are the attributes after `peer`. A word has `bytes + 1` in its low 40 bits and `peer + 1`
above them, so 0 means unknown. The assembler publishes only the type for the task, and appends the attributes
from each word to the type of that subtask.
"""

from tasktap.jit.compiler import Array, inline, int64, uint64
from tasktap.jit.intrinsics import load_word, move_bytes, store_word

TABLE_HEADER_BYTES = 5
WORD_BYTES = 8
MAX_SHARED_FIELD_BYTES = 16
BYTE_COUNT_BITS = 40
# This limit and BYTE_COUNT_BITS keep a subtask's type within MAX_TYPE_BYTES.
MAX_RANKS = 10**7
MAX_TABLE_SUBTASKS = 4000  # Keeps the encoded table within MAX_NAME_BYTES.
UNKNOWN_VALUE = -1
_TABLE_MARKER = 255  # Never occurs in UTF-8.
_ASCII_ZERO = ord("0")
_PEER_MASK = (1 << (64 - BYTE_COUNT_BITS)) - 1


@inline
def write_text(text: Array, offset: int, source: Array) -> int:
    """Copy `source` to `text` at `offset`, and return the end offset."""
    move_bytes(text, offset, source)
    return offset + len(source)


@inline
def write_decimal(text: Array, offset: int, number: int) -> int:
    """Write the non-negative `number` in decimal to `text` at `offset`, and return the end offset."""
    ten = uint64(10)
    end = offset + 1
    remaining_value = uint64(number) // ten
    while remaining_value:
        end = end + 1
        remaining_value = remaining_value // ten
    remaining_value = uint64(number)
    for digit_offset in range(end - 1, offset - 1, -1):
        text[digit_offset] = uint64(_ASCII_ZERO) + remaining_value % ten
        remaining_value = remaining_value // ten
    return end


@inline
def write_field(text: Array, offset: int, number: int) -> int:
    """Write a field separator and, unless it is UNKNOWN_VALUE, `number`. Return the end offset."""
    text[offset] = 0
    return offset + 1 if number == UNKNOWN_VALUE else write_decimal(text, offset + 1, number)


@inline
def write_table_header(text: Array, offset: int, type_bytes: int, shared_bytes: int) -> None:
    text[offset] = 0
    text[offset + 1] = _TABLE_MARKER
    text[offset + 2] = type_bytes & 255
    text[offset + 3] = type_bytes >> 8
    text[offset + 4] = shared_bytes


@inline
def write_subtask_entry(table: Array, subtask: int, byte_count: int, peer: int) -> None:
    word = (byte_count + 1 if byte_count + 1 < 1 << BYTE_COUNT_BITS else 0) | (peer + 1) << BYTE_COUNT_BITS
    store_word(table, WORD_BYTES * subtask, word)


@inline
def read_subtask_entry(table: Array, subtask: int) -> tuple[int, int]:
    """Return the byte count and the peer of `subtask`. Either may be UNKNOWN_VALUE."""
    word = load_word(table, WORD_BYTES * subtask) if WORD_BYTES * (subtask + 1) <= len(table) else 0
    return (word & (1 << BYTE_COUNT_BITS) - 1) - 1, (word >> BYTE_COUNT_BITS & _PEER_MASK) - 1


@inline
def has_table(name: Array) -> bool:
    return len(name) > TABLE_HEADER_BYTES and name[0] == 0 and name[1] == _TABLE_MARKER


@inline
def parse_table(name: Array) -> tuple[Array, Array, Array]:
    """Return the type, the shared fields and the words. Slicing clamps invalid sizes to `name`."""
    type_end = TABLE_HEADER_BYTES + int64(name[2]) + (int64(name[3]) << 8)
    shared_end = type_end + min(int64(name[4]), MAX_SHARED_FIELD_BYTES)
    return name[TABLE_HEADER_BYTES:type_end], name[type_end:shared_end], name[shared_end:]
