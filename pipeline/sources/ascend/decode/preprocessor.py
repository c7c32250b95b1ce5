"""The stateless part of decoding a device record: unswizzling its ids and converting its time.

The kernels treat a record's first 32 bytes as four 64-bit words. They have no branch that depends on a
record, so that they compile to SIMD code. `formats.make_stars_record_dtype` shows the bit fields.
"""

from tasktap.jit.compiler import (
    INT64_TYPE,
    Array,
    StructElement,
    inline,
    int64,
    kernel,
    make_array_type,
    uint32,
    uint64,
)
from tasktap.sources.ascend import formats
from tasktap.sources.ascend.decode.decoder_state import COUNTER_SKIP_CODE, DECODER_CONFIG_DTYPE
from tasktap.sources.ascend.formats import COUNTER_MASK, FUNCTION_BITS, FUNCTION_MASK, NS_PER_SECOND

FOLLOWS_LOSS_FLAG = 16  # In a preprocessed record's `counter`: the record's magic was cleared.
ID_MODE_WIDE = 0
ID_MODE_EXPAND = 1
ID_MODE_CLASSIC = 2

_WORDS_PER_RECORD = 4
_LOW_HALF_MASK = 0xFFFFFFFF
# Fields of a record's first word.
_SUBTASK_FUNCTION_BIT = 32
_HARDWARE_TYPE_SHIFT = 10
_HARDWARE_TYPE_MASK = 63
_MAGIC_MASK = 0xFFFF0000
_HEAD_AND_STREAM_MASK = 0xFFFF0000FFFF
# Expand mode never swaps the ids of these hardware types.
_PLACE_HOLDER_SQE = 3
_EVENT_RECORD_SQE = 4


@inline
def _unswizzle_ids(first_word: int, id_mode: int) -> int:
    """Return `task << 32 | stream`. The hardware stores bits of each id in the other's field."""
    stream = first_word >> 32 & 0xFFFF
    task = first_word >> 48 & 0xFFFF
    if id_mode == ID_MODE_WIDE:
        return first_word & ~_LOW_HALF_MASK | formats.UNKNOWN_STREAM
    if id_mode == ID_MODE_EXPAND:
        # Bit 15 of the stream field means that the low 15 bits of the two fields are swapped.
        hardware_type = first_word >> _HARDWARE_TYPE_SHIFT & _HARDWARE_TYPE_MASK
        swapped_key = (stream & 0x7FFF | task & 0x8000) << 32 | task & 0x7FFF
        is_swapped = (
            (stream >= 0x8000) & (hardware_type != _PLACE_HOLDER_SQE) & (hardware_type != _EVENT_RECORD_SQE)
        )
        return swapped_key if is_swapped else task << 32 | stream & 0x7FFF
    # A classic stream id has 11 bits. Bit 12 of its field means that bits 13-15 belong to the task id.
    # Otherwise, bit 13 means that the low bits of the two fields are swapped.
    split_key = (task & 0x1FFF | stream & 0xE000) << 32 | stream & 0x7FF
    swapped_key = (stream & 0xFFF | task & 0xF000) << 32 | task & 0x7FF
    return split_key if stream & 0x1000 else swapped_key if stream & 0x2000 else task << 32 | stream & 0x7FF


@inline
def _preprocess_range(config: StructElement, words: Array, output_words: Array, id_mode: int) -> bool:
    """Convert `words`. Return False if a time is wrong, as its ticks from the base exceed 32 bits."""
    # A base at an integer second keeps floor(ticks * 1e9 / hz) exact with 32-bit multiplications.
    base_seconds = (words[1] - config["device_ticks"]) // config["device_hz"]
    base_ticks = config["device_ticks"] + base_seconds * config["device_hz"]
    base_ns = config["wall_ns"] + base_seconds * NS_PER_SECOND
    integer_ns_per_tick = config["integer_ns_per_tick"]
    fraction_high = config["fraction_high"]
    fraction_low = config["fraction_low"]
    tick_bits_used = 0
    previous_counter = int64(words[0] >> FUNCTION_BITS)  # So the first record gets COUNTER_SKIP_CODE.
    for index in range(len(words) // _WORDS_PER_RECORD):
        offset = _WORDS_PER_RECORD * index
        first_word = words[offset]
        ticks = words[offset + 1] - base_ticks
        subtask_fields = words[offset + 2]
        # Unless all four words are used, LLVM loads the others with slow gather instructions.
        padding = words[offset + 3] & 0xFF000000
        tick_bits_used |= ticks
        low_ticks = uint32(ticks)
        fraction_ns = (low_ticks * fraction_high + (low_ticks * fraction_low >> uint64(32))) >> uint64(32)
        type_number = (
            subtask_fields & 0xFF
            if first_word & _SUBTASK_FUNCTION_BIT
            else first_word >> _HARDWARE_TYPE_SHIFT & _HARDWARE_TYPE_MASK
        )
        loss_flag = 0 if first_word & _MAGIC_MASK else FOLLOWS_LOSS_FLAG
        counter = first_word >> FUNCTION_BITS & COUNTER_MASK | loss_flag
        output_words[offset] = base_ns + int64(low_ticks * integer_ns_per_tick + fraction_ns)
        key = _unswizzle_ids(first_word, id_mode)
        # `expected_order_code`, in the high half: 2 * task - 1 for a begin, and otherwise 2 * task.
        order_code = (key & ~_LOW_HALF_MASK) * 2 - (0 if first_word & FUNCTION_MASK else 1 << 32)
        is_consecutive = counter == (previous_counter + 1) & COUNTER_MASK
        order_code = order_code if is_consecutive else COUNTER_SKIP_CODE << 32
        previous_counter = first_word >> FUNCTION_BITS
        output_words[offset + 1] = key
        output_words[offset + 2] = (
            (subtask_fields >> 16 & 0xFFFF | 1 << 16) << 32 if first_word & _SUBTASK_FUNCTION_BIT else 0
        )
        function_and_type = first_word & FUNCTION_MASK | type_number << FUNCTION_BITS
        output_words[offset + 3] = function_and_type | counter << 16 | padding | order_code
    return tick_bits_used >> 32 == 0


@kernel(make_array_type("i8"), INT64_TYPE)
def convert_hwts_to_stars(words: Array, chip: int) -> None:
    """Rewrite the HWTS records in `words`, in place, as STARS records with classic ids."""
    for index in range(len(words) // _WORDS_PER_RECORD):
        offset = _WORDS_PER_RECORD * index
        # An HWTS head has the function in bits 0-2, the counter in bits 4-7 and the type in bits 8-15.
        first_word = words[offset]
        stream = words[offset + 2] & 0x7FF
        hardware_type = (
            formats.UNTYPED_HARDWARE_TYPE
            if chip == formats.UNTYPED_CHIP
            else min(first_word >> 8 & 0xFF, formats.UNTYPED_HARDWARE_TYPE)
        )
        counter = first_word >> 4 & COUNTER_MASK
        head = first_word & 7 | counter << FUNCTION_BITS | hardware_type << _HARDWARE_TYPE_SHIFT
        words[offset] = first_word & ~_HEAD_AND_STREAM_MASK | stream << 32 | head
        words[offset + 2] = 0


@kernel(make_array_type(DECODER_CONFIG_DTYPE), make_array_type("i8"), make_array_type("i8"), INT64_TYPE)
def preprocess_records(configs: Array, words: Array, output_words: Array, id_mode: int) -> None:
    """Convert the device records in `words` to as many PREPROCESSED_RECORD_DTYPE ones in `output_words`."""
    record_count = len(words) // _WORDS_PER_RECORD
    converted_count = 0
    range_length = record_count  # It is halved until the times of a range fit one base.
    while converted_count < record_count:
        range_length = min(range_length, record_count - converted_count)
        start = _WORDS_PER_RECORD * converted_count
        end = _WORDS_PER_RECORD * (converted_count + range_length)
        source = words[start:end]
        target = output_words[start:end]
        if id_mode == ID_MODE_EXPAND:  # A constant argument gives each mode its own compiled loop.
            is_exact = _preprocess_range(configs[0], source, target, ID_MODE_EXPAND)
        elif id_mode == ID_MODE_CLASSIC:
            is_exact = _preprocess_range(configs[0], source, target, ID_MODE_CLASSIC)
        else:
            is_exact = _preprocess_range(configs[0], source, target, ID_MODE_WIDE)
        if is_exact or range_length == 1:
            converted_count += range_length
            range_length *= 2
        else:
            range_length //= 2
