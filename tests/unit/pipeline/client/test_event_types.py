"""The reference manual lists the whole API and every event."""

import re

import tasktap
from tasktap.schemas.events import EventMessage

from support.paths import REFERENCE_DOCS_DIRECTORY

MANUAL = "\n".join((REFERENCE_DOCS_DIRECTORY / page).read_text() for page in ("python.md", "events.md"))
COMMON_FIELDS = {"host", "run", "scope"}


def test_manual_names_every_export():
    assert [name for name in tasktap.__all__ if not re.search(rf"\b{name}\b", MANUAL)] == []


def test_manual_lists_every_field_of_every_event():
    for event_type in EventMessage.__args__:
        row_pattern = rf"^\| `{event_type.__name__}` \| `{event_type.__struct_config__.tag}` \|(.*?)\|"
        listed_fields = set(re.findall(r"`(\w+)`", re.search(row_pattern, MANUAL, re.MULTILINE)[1]))
        assert listed_fields - COMMON_FIELDS == set(event_type.__struct_fields__) - COMMON_FIELDS


def test_event_union_works_with_isinstance():
    assert isinstance(tasktap.ChannelOpened(channel=1, device=0, source="test"), tasktap.Event)
