"""The union of the event types that a fleet reader yields."""

from tasktap.client.batch import TaskBatch
from tasktap.client.fleet.snapshot import FleetSnapshot
from tasktap.client.fleet.summary import HostSummary
from tasktap.schemas.events import EventMessage

# This is a plain union, because it is part of `tasktap.Event`, which must work with `isinstance`.
FleetEvent = TaskBatch | EventMessage | HostSummary | FleetSnapshot
