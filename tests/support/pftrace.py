"""Reads a trace with Perfetto's own protobuf classes, by the rules of its trace processor."""

from collections import defaultdict
from typing import NamedTuple

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TracePacket, TrackEvent


class PerfettoSlice(NamedTuple):
    track: tuple
    name: str
    category: str
    start_ns: int
    end_ns: int | None
    parent: str | None
    arguments: dict


def read_slices(data):
    """Return the slices. Fail on an unknown track or name, decreasing time in a track, or an open slice."""
    tracks = {0: ()}
    open_slice_stacks = defaultdict(list)
    last_timestamps = defaultdict(int)
    slices = []
    interned_tables = None
    for packet in Trace.FromString(data).packet:
        assert packet.trusted_packet_sequence_id
        if packet.sequence_flags & TracePacket.SEQ_INCREMENTAL_STATE_CLEARED:
            interned_tables = defaultdict(dict)
        for field, entries in packet.interned_data.ListFields():
            for entry in entries:
                assert entry.iid and entry.iid not in interned_tables[field.name]  # noqa: PT018
                interned_tables[field.name][entry.iid] = (
                    entry.name if hasattr(entry, "name") else entry.str.decode()
                )
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            assert track.uuid not in tracks
            tracks[track.uuid] = (*tracks[track.parent_uuid], track.name)
        if not packet.HasField("track_event"):
            continue
        event = packet.track_event
        uuid = packet.track_event.track_uuid
        assert packet.timestamp >= last_timestamps[uuid]
        last_timestamps[uuid] = packet.timestamp
        if event.type == TrackEvent.TYPE_SLICE_END:
            index = open_slice_stacks[uuid].pop()
            slices[index] = slices[index]._replace(end_ns=packet.timestamp)
            continue
        assert packet.sequence_flags & TracePacket.SEQ_NEEDS_INCREMENTAL_STATE
        arguments = {}
        for annotation in event.debug_annotations:
            key = interned_tables["debug_annotation_names"][annotation.name_iid]
            if annotation.HasField("int_value"):
                arguments[key] = annotation.int_value
            elif annotation.HasField("string_value"):
                arguments[key] = annotation.string_value
            else:
                arguments[key] = interned_tables["debug_annotation_string_values"][
                    annotation.string_value_iid
                ]
        name = interned_tables["event_names"][event.name_iid]
        category = interned_tables["event_categories"][event.category_iids[0]]
        parent = slices[open_slice_stacks[uuid][-1]].name if open_slice_stacks[uuid] else None
        slices.append(
            PerfettoSlice(
                track=tracks[uuid],
                name=name,
                category=category,
                start_ns=packet.timestamp,
                end_ns=None,
                parent=parent,
                arguments=arguments,
            )
        )
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            open_slice_stacks[uuid].append(len(slices) - 1)
    assert not any(open_slice_stacks.values())
    return slices
