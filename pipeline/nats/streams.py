"""Creation of the fleet's streams. An existing stream is never modified, so operators can set limits."""

import contextlib
from typing import NamedTuple

from nats.aio.client import Client
from nats.js import api
from nats.js.errors import APIError, NotFoundError

from tasktap.nats.connection import NATS_REQUEST_TIMEOUT_SECONDS
from tasktap.schemas.fleet import NatsStreamKind, get_stream_name, make_subject
from tasktap.schemas.limits import MIB

MAX_READERS_STREAM_BYTES = 64 * MIB
DEFAULT_REPLICA_COUNT = 3
_HOUR_SECONDS = 3600
_DAY_SECONDS = 24 * _HOUR_SECONDS
_NOT_CLUSTERED_ERROR_CODE = 10074


class _StreamRetention(NamedTuple):
    size_share: float  # Of the setting `nats_stream_mb`.
    max_age_seconds: int


_RETENTION_BY_STREAM: dict[NatsStreamKind, _StreamRetention] = {
    "events": _StreamRetention(size_share=1 / 8, max_age_seconds=7 * _DAY_SECONDS),
    "summaries": _StreamRetention(size_share=3 / 8, max_age_seconds=_HOUR_SECONDS),
    "tasks": _StreamRetention(size_share=1 / 2, max_age_seconds=_HOUR_SECONDS),
}


async def ensure_stream(
    client: Client, stream_kind: NatsStreamKind, *, total_mb: int = 0, replica_count: int | None = None
) -> api.StreamConfig:
    """Create the stream if it is missing, and return its configuration.

    Without `replica_count`, it has `DEFAULT_REPLICA_COUNT` replicas in a cluster and one on a single server.
    """
    manager = client.jsm(timeout=NATS_REQUEST_TIMEOUT_SECONDS)
    stream_name = get_stream_name(stream_kind)
    with contextlib.suppress(NotFoundError):
        return (await manager.stream_info(stream_name)).config
    config = api.StreamConfig(stream_name, subjects=[f"{make_subject(stream_kind)}.>"])
    if stream_kind == "readers":
        config.max_bytes = MAX_READERS_STREAM_BYTES
        config.max_msgs_per_subject = 1
    else:
        # `duplicate_window` stays unset: the server then uses 2 minutes, or its own limit if that is lower.
        retention = _RETENTION_BY_STREAM[stream_kind]
        config.max_age = retention.max_age_seconds
        config.max_bytes = int(retention.size_share * total_mb * MIB)
    try:
        return (await manager.add_stream(config, num_replicas=replica_count or DEFAULT_REPLICA_COUNT)).config
    except APIError as error:
        if replica_count or error.err_code != _NOT_CLUSTERED_ERROR_CODE:
            raise
    return (await manager.add_stream(config, num_replicas=1)).config
