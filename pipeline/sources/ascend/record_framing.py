"""The Numba kernel that finds the valid records in a buffer, and resynchronizes after damaged bytes."""

from tasktap.jit.compiler import INT64_TYPE, Array, inline, int64, kernel, make_array_type, uint64
from tasktap.sources.ascend.formats import make_stars_record_dtype

# The rest of a 64-byte device record is padding. Dropping it early keeps a chunk in the CPU cache.
UNPADDED_RECORD_DTYPE = make_stars_record_dtype(32)
_MAGIC_BYTES = 2


@inline
def _read_uint16(data: Array, offset: int) -> int:
    return int64(data[uint64(offset)]) | int64(data[uint64(offset) + uint64(1)]) << 8


@inline
def _has_magic(data: Array, offset: int, magic: int) -> bool:
    """Return whether `magic` is at `offset`. An offset past the end of `data` counts as a match."""
    if offset + _MAGIC_BYTES > len(data):
        return True
    return _read_uint16(data, offset) == magic


@inline
def _has_magic_within_data(data: Array, offset: int, magic: int) -> bool:
    return offset + _MAGIC_BYTES <= len(data) and _read_uint16(data, offset) == magic


@inline
def _is_valid_record(data: Array, offset: int, record_bytes: int, magic: int, skipped_bytes: int) -> bool:
    """Return whether the record whose magic would be at `offset` is complete.

    `skipped_bytes` is the distance from the last valid record. Damage may have shifted all later records.
    """
    if not _has_magic(data, offset, magic):
        return False
    is_next_valid = _has_magic(data, offset + record_bytes, magic)
    bytes_to_alignment = -skipped_bytes % record_bytes if skipped_bytes else 0
    if bytes_to_alignment:
        # Other fields can equal the magic, so change the alignment only if the old one has no record.
        return is_next_valid and not _has_magic_within_data(data, offset + bytes_to_alignment, magic)
    if is_next_valid or _has_magic_within_data(data, offset + 2 * record_bytes, magic):
        return True
    # If another record starts inside this one, this one is truncated.
    for inner_offset in range(offset + 1, min(offset + record_bytes, len(data) - 1)):
        if _has_magic(data, inner_offset, magic) and _has_magic(data, inner_offset + record_bytes, magic):
            return False
    return True


@kernel(
    make_array_type("u1"),
    make_array_type(UNPADDED_RECORD_DTYPE),
    INT64_TYPE,
    INT64_TYPE,
    INT64_TYPE,
    INT64_TYPE,
    INT64_TYPE,
    INT64_TYPE,
)
def compact_valid_records(
    data: Array,
    unpadded_view: Array,
    record_bytes: int,
    output_record_bytes: int,
    magic_offset: int,
    magic: int,
    is_last: int,
    in_damage: int,
) -> tuple[int, int, int]:
    """Move the first `output_record_bytes` of each valid record to the front of `data`.

    `unpadded_view` is the same memory as `data`. Unless `is_last`, the last records are left for the next
    call, because validating a record needs the two after it. `in_damage` means that damage precedes `data`.
    A record that follows damage has its magic cleared.

    Returns the count of valid records, the bytes consumed, and 1 if those end in damage or else 0.
    """
    last_offset = len(data) - (1 if is_last else 3) * record_bytes
    offset = 0
    valid_count = 0
    skipped_bytes = 0
    in_damage = 1 if in_damage else 0
    if not in_damage and last_offset > 0 and _read_uint16(data, magic_offset) == magic:
        # The fast path: a record that is directly followed by another one is valid.
        while (
            offset < last_offset - magic_offset - 1
            and _read_uint16(data, offset + record_bytes + magic_offset) == magic
        ):
            if output_record_bytes != record_bytes:
                unpadded_view[uint64(valid_count)] = unpadded_view[uint64(2 * valid_count)]
            offset += record_bytes
            valid_count += 1
    while offset <= last_offset:
        if not _is_valid_record(data, offset + magic_offset, record_bytes, magic, skipped_bytes):
            offset += 1
            skipped_bytes += 1
            in_damage = 1
            continue
        output_offset = valid_count * output_record_bytes
        if offset != output_offset:
            for byte_index in range(output_record_bytes):
                data[output_offset + byte_index] = data[offset + byte_index]
        if in_damage:
            data[output_offset + magic_offset] = 0
            data[output_offset + magic_offset + 1] = 0
        offset += record_bytes
        valid_count += 1
        skipped_bytes = 0
        in_damage = 0
    if not is_last:
        offset -= skipped_bytes % record_bytes  # The next chunk must start at the same alignment.
    return valid_count, offset, in_damage
