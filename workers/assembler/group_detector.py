"""Detection of communicator groups in a channel's messages. All other processes use its result."""

from collections.abc import Callable

import numpy as np

from tasktap.schemas import attributes, limits, wire
from tasktap.schemas.process_messages import GroupJoined
from tasktap.schemas.teams import MAX_GROUP_NAME_CHARACTERS, GroupMembership
from tasktap.shm.history import ChannelHistory
from tasktap.workers.assembler import name_list
from tasktap.workers.assembler.message_builder import MessageBuilder

_SEPARATOR_BYTE = ord(attributes.FIELD_SEPARATOR)


class GroupDetector:
    """Maintains `groups` for the headers of a channel's messages, and calls `on_group` for each new group."""

    def __init__(self, history: ChannelHistory, on_group: Callable[[GroupJoined], None]) -> None:
        """Resume from the newest header in `history`, because a replay skips the published tasks."""
        self.groups: tuple[GroupMembership, ...] = ()  # In order of first use.
        self._channel = history.identity.channel
        self._on_group = on_group
        self._membership_by_group: dict[str, GroupMembership] = {}
        self._text_bytes = 0
        if history.message_count:
            header = wire.decode_header(history.copy_header(history.message_count - 1))
            # They are reported again, in case the supervisor missed the previous worker's last messages.
            for membership in header.groups or ():
                self._store_membership(membership)

    def scan_message(self, builder: MessageBuilder) -> None:
        offsets, text = name_list.get_used_names(builder.names)
        if _SEPARATOR_BYTE not in text.tobytes():
            return
        separator_offsets = np.flatnonzero(text == _SEPARATOR_BYTE)
        separator_counts = np.bincount(offsets.searchsorted(separator_offsets, "right") - 1)
        # `group` is the last type attribute, so only a name that has every separator can contain one.
        for name_index in np.flatnonzero(separator_counts >= len(attributes.TYPE_ATTRIBUTE_NAMES)).tolist():
            name = text[offsets[name_index] : offsets[name_index + 1]].tobytes().decode()
            _, details = attributes.decode_type_with_details(name)
            group = (details.group or "")[:MAX_GROUP_NAME_CHARACTERS]
            if not (group and self._should_store(group, details.group_size)):
                continue
            # Only a type has attributes, but a kernel name can also contain NUL bytes.
            if name_index in builder.rows["type"][: builder.counts["row_count"][0]]:
                self._store_membership(
                    GroupMembership(group=group, rank=details.group_rank, size=details.group_size)
                )

    def _should_store(self, group: str, size: int | None) -> bool:
        """Return True if `group` is new and within the limits, or if `size` is the first stated for it."""
        if membership := self._membership_by_group.get(group):
            return membership.size is None and size is not None
        return (
            len(self.groups) < limits.MAX_GROUPS_PER_CHANNEL
            and self._text_bytes + len(group.encode()) <= limits.MAX_GROUP_TEXT_BYTES
        )

    def _store_membership(self, membership: GroupMembership) -> None:
        if membership.group not in self._membership_by_group:
            self._text_bytes += len(membership.group.encode())
            self._on_group(GroupJoined(channel=self._channel, membership=membership))
        self._membership_by_group[membership.group] = membership
        self.groups = tuple(self._membership_by_group.values())
