"""Splits all entries of a message's name table at once, as `decode_type_with_details` splits one.

A table has one entry for each task if a type attribute such as `bytes` differs between tasks.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tasktap.schemas.attributes import MAX_DIGITS, NO_VALUE, TEXT_ATTRIBUTE_NAMES, TYPE_ATTRIBUTE_NAMES

_DECIMAL_BASE = 10
_DIGIT_EXPONENTS = np.arange(MAX_DIGITS)
_DIGIT_WEIGHTS = _DECIMAL_BASE**_DIGIT_EXPONENTS
_FIELD_INDEXES = np.arange(len(TYPE_ATTRIBUTE_NAMES))[:, None]


class TextSpans(NamedTuple):
    """The string of entry `i` is the bytes from `starts[i]` to `ends[i]` of the table's text."""

    starts: npt.NDArray[np.int64]
    ends: npt.NDArray[np.int64]


class DecodedNameTable(NamedTuple):
    """Each array has one element for each entry. A type attribute that no entry has may be omitted."""

    names: TextSpans
    number_attributes: dict[str, npt.NDArray[np.int64]]  # An absent or invalid number is NO_VALUE.
    text_attributes: dict[str, TextSpans]  # An absent text is empty.


def decode_name_table(offsets: npt.NDArray[np.uint32], text: npt.NDArray[np.uint8]) -> DecodedNameTable:
    """Decode the result of `TaskBatch.get_encoded_names`."""
    entry_bounds = np.minimum(offsets, len(text), dtype=np.int64)
    entries = TextSpans(starts=entry_bounds[:-1], ends=entry_bounds[1:])
    if text.all():  # `FIELD_SEPARATOR` is NUL, the only byte that is false.
        return DecodedNameTable(names=entries, number_attributes={}, text_attributes={})
    starts, ends = _split_entries(entries, text)
    max_lengths = (ends - starts).max(axis=1).tolist()
    text_attributes = {}
    number_part_indexes = {}
    for part_index, name in enumerate(TYPE_ATTRIBUTE_NAMES, 1):
        if not max_lengths[part_index]:
            continue
        if name in TEXT_ATTRIBUTE_NAMES:
            text_attributes[name] = TextSpans(starts=starts[part_index], ends=ends[part_index])
        else:
            number_part_indexes[name] = part_index
    # For a small table the time is in the number of NumPy calls, so all fields are parsed together.
    part_indexes = list(number_part_indexes.values())
    max_length = max((max_lengths[part_index] for part_index in part_indexes), default=1)
    number_spans = TextSpans(starts=starts.take(part_indexes, axis=0), ends=ends.take(part_indexes, axis=0))
    numbers = _parse_numbers(number_spans, text, min(max_length, MAX_DIGITS))
    return DecodedNameTable(
        names=TextSpans(starts=starts[0], ends=ends[0]),
        number_attributes=dict(zip(number_part_indexes, numbers, strict=True)),
        text_attributes=text_attributes,
    )


def _split_entries(entries: TextSpans, text: npt.NDArray[np.uint8]) -> TextSpans:
    """Return arrays with one row for each part of an entry: the name, then each field.

    The last field extends to the end of the entry, even over a separator.
    """
    separators = np.concatenate([(text == 0).nonzero()[0], [len(text)]])
    separator_offsets = separators.take(separators.searchsorted(entries.starts) + _FIELD_INDEXES, mode="clip")
    starts = np.concatenate([entries.starts[None], separator_offsets + 1])
    ends = np.concatenate([separator_offsets, entries.ends[None]])
    return TextSpans(starts=np.minimum(starts, entries.ends), ends=np.minimum(ends, entries.ends))


def _parse_numbers(spans: TextSpans, text: npt.NDArray[np.uint8], max_digits: int) -> npt.NDArray[np.int64]:
    """Return the value of each span that is 1 to `max_digits` ASCII digits, and NO_VALUE for the others."""
    lengths = spans.ends - spans.starts
    is_candidate = (lengths > 0) & (lengths <= max_digits)
    exponents = _DIGIT_EXPONENTS[:max_digits, None]
    characters = text.take(spans.ends[is_candidate] - 1 - exponents, mode="clip")
    # A byte below "0" wraps around, so every byte that is not a digit gives 10 or more.
    digits = (characters - ord("0")) * (exponents < lengths[is_candidate])
    numbers = np.full(lengths.shape, NO_VALUE)
    is_valid = digits.max(axis=0) < _DECIMAL_BASE
    numbers[is_candidate] = np.where(is_valid, _DIGIT_WEIGHTS[:max_digits] @ digits, NO_VALUE)
    return numbers
