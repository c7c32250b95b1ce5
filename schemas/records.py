"""The layout of a ring record: 32 bytes, little-endian and vendor-neutral.

The channel's producer writes every field before it advances `WRITTEN_CURSOR`. The assembler only reads
records. `op` selects one of four layouts, and bytes 30 and 31 are unused:

    offset         0      4        8        12     16      20        22     24     28   29
    device record  | time_ns       | stream | task | epoch | subtask | -    | type | op | kind       |
    registration   | name | kernel | stream | task | epoch | display_stream | type | op | kind       |
    attributes     | attribute_values (3 of 8 bytes)                      | indexes| op | count      |
    text           | text                                                          | op | text_bytes |

The remaining ops are markers, which use only `op`.

(stream, task, epoch) identifies a task. A source increments `epoch` when task ids wrap or a stream id is
reused, so that one key never refers to two tasks. `name`, `kernel` and `type` are ids that NAME records
define; id 0 is the empty name.
"""

from enum import IntEnum

import numpy as np

RECORD_TEXT_BYTES = 28
MAX_RECORD_ATTRIBUTES = 3


class RecordOp(IntEnum):
    """The type of a record. Values 0 to 3 are device records, which are the only ones that ledgers count."""

    BEGIN = 0
    END = 1
    SUBTASK_BEGIN = 2
    SUBTASK_END = 3
    REGISTER = 4  # Names one execution of a task. Registrations with the same key are used oldest first.
    REGISTER_PERSISTENT = 5  # Names every execution of the key, until another such record replaces it.
    LOSS = 6  # Device records are missing at this position.
    TEXT = 7  # A fragment of text that the next NAME or EVENT record completes.
    NAME = 8  # The accumulated text is the next name. Name ids start at 1.
    EVENT = 9  # The accumulated text is an encoded event, to be published at this position.
    RESET_NAMES = 10  # Name ids restart at 1.
    # Registrations are missing at this position, so a pending one may belong to an execution that was lost.
    REGISTRATIONS_LOST = 11
    ABORT_OPEN_TASKS = 12  # No task that is open at this position will get an END record.
    # Persistent registrations are missing at this position, so earlier ones may have been replaced.
    PERSISTENT_REGISTRATIONS_LOST = 13
    # Column attributes of the latest registration. These records directly follow it, in the same commit.
    ATTRIBUTES = 14


def make_dtype(itemsize: int, **fields: tuple[object, int]) -> np.dtype[np.void]:
    """Return a structured dtype from `name=(format, offset)` arguments. Fields may overlap."""
    formats, offsets = zip(*fields.values(), strict=True)
    spec = {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": itemsize}
    return np.dtype(spec)  # type: ignore[call-overload,no-any-return]


RECORD_DTYPE = make_dtype(
    32,
    time_ns=("<i8", 0),
    stream=("<u4", 8),
    task=("<u4", 12),
    epoch=("<u4", 16),
    subtask=("<u2", 20),
    type=("<u4", 24),
    op=("u1", 28),
    kind=("u1", 29),
    # Bytes 8 to 31 as 64-bit words, which a hot loop can load or store in one instruction.
    key=("<i8", 8),
    epoch_subtask_word=("<i8", 16),
    type_op_kind_word=("<i8", 24),
    # Registration fields, which overlap `time_ns` and `subtask`.
    name=("<u4", 0),
    kernel=("<u4", 4),
    names=("<i8", 0),  # `name` and `kernel` as one word.
    display_stream=("<u4", 20),  # The stream to publish. Some devices' records lack the stream.
    # Fields of ATTRIBUTES records. An index refers to `COLUMN_ATTRIBUTES`.
    attribute_values=(("<i8", MAX_RECORD_ATTRIBUTES), 0),
    attribute_indexes=(("u1", MAX_RECORD_ATTRIBUTES), 24),
    attribute_count=("u1", 29),
    # Fields of TEXT, NAME and EVENT records.
    text=(("u1", RECORD_TEXT_BYTES), 0),
    text_bytes=("u1", 29),
)
