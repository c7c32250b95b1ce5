"""The unions of the event types that a subscription yields."""

from tasktap.client.batch import TaskBatch
from tasktap.client.fleet.event_types import FleetEvent
from tasktap.client.snapshot import Snapshot
from tasktap.schemas.events import EventMessage

# These are plain unions, because `isinstance` rejects an alias made by a `type` statement.
LocalRunEvent = TaskBatch | EventMessage | Snapshot
Event = LocalRunEvent | FleetEvent
