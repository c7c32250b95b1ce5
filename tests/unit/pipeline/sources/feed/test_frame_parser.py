"""The error messages for invalid frames."""

import pytest

from tasktap.schemas.errors import TasktapError
from tasktap.sources.feed.frame_parser import parse_frame, validate_attributes, validate_entries

from support.feed_protocol import pack_entry, pack_frame


@pytest.mark.parametrize(
    ("frame", "expected_error"),
    [
        (b"x", "it has 1 bytes, expected 48 to 131072"),
        (b"TTF2" + pack_frame(1)[4:], "magic=b'TTF2', expected b'TTF1'"),
        (pack_frame(1, dropped=(0, 2**48, 0)), f"a drop count is {2**48}"),
        (pack_frame(1, [pack_entry(9)])[:-7], "its 81 bytes do not match entry_count=1, name_count=0"),
        (pack_frame(1, names=[b"x" * 40_000]), "a name has 40000 bytes, expected at most 32768"),
        (pack_frame(1, flags=1 << 31 | 1), "flags=0x80000001 sets attribute bit 31, expected bits 16 to "),
        (
            pack_frame(1, [pack_entry(9)], flags=0x30000, attribute_values=[1]),
            "its 96 bytes do not match entry_count=1, name_count=0, 2 attribute values per entry",
        ),
    ],
    ids=["short", "magic", "drop_count", "truncated", "long_name", "attribute_bit", "attribute_count"],
)
def test_parse_frame_names_the_invalid_value(frame, expected_error):
    with pytest.raises(TasktapError, match=expected_error):
        parse_frame(bytearray(frame), len(frame))


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"entry_type": 9}, "entry 1: entry_type=9, expected 0 to 6"),
        ({"kind": 5}, "entry 1: kind=5, expected 0 to 4"),
        ({"name": 41}, "entry 1: name index 41 exceeds name_count=12"),
    ],
)
def test_validate_entries_names_the_invalid_field(fields, expected_error):
    frame = pack_frame(1, [pack_entry(0, name=12), pack_entry(1, **fields)])
    entries = parse_frame(bytearray(frame), len(frame)).entries
    with pytest.raises(TasktapError, match=expected_error):
        validate_entries(entries, name_count=12)


@pytest.mark.parametrize(("x", "y", "z"), [(0, 2, 3), (1, 0, 3), (1, 2, 0)])
def test_validate_attributes_rejects_zero_except_in_a_begin_or_end(x, y, z):
    entries = [pack_entry(0, entry_type=0), pack_entry(1), pack_entry(2)]
    values = [0, 0, 0, -(2**63), 0, x | y << 32 | z << 48]  # `sequence` and `block` of each entry.
    frame = pack_frame(1, entries, flags=1 << 17 | 1 << 19, attribute_values=values)
    with pytest.raises(TasktapError, match=rf"entry 2: block=\({x}, {y}, {z}\), expected \(1, 1, 1\) to"):
        validate_attributes(parse_frame(bytearray(frame), len(frame)))


def test_validate_attributes_rejects_a_negative_sequence():
    entries = [pack_entry(0), pack_entry(1)]
    frame = pack_frame(1, entries, flags=1 << 17, attribute_values=[-(2**63), -5])
    with pytest.raises(TasktapError, match="entry 1: sequence=-5, expected 0 or more"):
        validate_attributes(parse_frame(bytearray(frame), len(frame)))
