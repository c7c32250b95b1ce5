"""The pool of worker processes, and the handling of `Scale` requests."""

import itertools
import time
from collections.abc import Callable

from tasktap.schemas import limits
from tasktap.schemas.control import Refused, Scaled
from tasktap.schemas.events import EventMessage, ScaleDown, ScaleDownFailed, ScaleUp, ScaleUpFailed
from tasktap.supervisor.accelerator_resource import AcceleratorResource
from tasktap.supervisor.processes.child import ChildProcess

WORKER_GROUP_NAME = "workers"

type ScaleReplyCallback = Callable[[Scaled | Refused], None]


class WorkerPool:
    def __init__(
        self,
        *,
        create_worker: Callable[[str], ChildProcess],
        publish_event: Callable[[EventMessage], None],
        resource: AcceleratorResource,
        handover_timeout_seconds: float,
    ) -> None:
        self.workers: list[ChildProcess] = []
        self._create_worker = create_worker
        self._publish_event = publish_event
        self._resource = resource
        self._handover_timeout_ns = int(handover_timeout_seconds * 1e9)
        # The state of the `Scale` request in progress. There is at most one.
        self._send_scale_reply: ScaleReplyCallback | None = None
        self._joining_workers: list[ChildProcess] = []
        self._scale_error: str | None = None

    def add_worker(self) -> ChildProcess:
        """Add a worker with the lowest unused index in its name."""
        used_names = {worker.name for worker in self.workers}
        candidate_names = (f"worker-{index}" for index in itertools.count())
        worker = self._create_worker(next(name for name in candidate_names if name not in used_names))
        self.workers.append(worker)
        return worker

    def list_usable_workers(self) -> list[ChildProcess]:
        """Return the workers that may own channels. A running, crash-looping one is the last resort."""
        candidates = [worker for worker in self.workers if worker.was_ever_ready and not worker.is_draining]
        healthy_workers = [worker for worker in candidates if not worker.is_crash_looping]
        return healthy_workers or [worker for worker in candidates if worker.is_ready]

    def scale_workers(self, worker_count: int, send_reply: ScaleReplyCallback) -> None:
        """Start scaling to `worker_count`. `advance_scaling` replies once every channel has migrated."""
        if self._send_scale_reply:
            send_reply(Refused("the previous scale request has not finished"))
            return
        self._send_scale_reply = send_reply
        self._scale_error = None
        if worker_count > limits.MAX_WORKERS:
            error = f"there can be at most {limits.MAX_WORKERS} workers, not {worker_count}"
            self._fail_scale_up("limit reached", error)
        elif worker_count < 1:
            self._fail_scale_down(f"there must be at least 1 worker, not {worker_count}")
        elif worker_count > len(self.workers):
            self._scale_up(worker_count - len(self.workers))
        else:
            self._scale_down(worker_count)

    def remove_exited_worker(self, worker: ChildProcess) -> bool:
        """Remove `worker` if it exited while joining or leaving the pool. Return whether it was removed."""
        if worker.is_draining:
            self._fail_scale_down(f"{worker.name} did not hand over its channels ({worker.last_failure})")
        elif worker in self._joining_workers and not worker.was_ever_ready:
            self._fail_scale_up("could not start", f"{worker.name} could not start: {worker.last_failure}")
        else:
            return False
        self.workers.remove(worker)
        return True

    def advance_scaling(
        self, *, has_channels: Callable[[ChildProcess], bool], is_migrating: bool
    ) -> list[ChildProcess]:
        """Remove and return the drained workers, which the caller must terminate.

        If there are none, and no worker or channel is in transition, reply to the `Scale` request.
        """
        drained_workers = [
            worker for worker in self.workers if worker.is_draining and not has_channels(worker)
        ]
        self.workers = [worker for worker in self.workers if worker not in drained_workers]
        is_in_transition = any(worker.is_draining or not worker.was_ever_ready for worker in self.workers)
        if self._send_scale_reply and not (is_migrating or is_in_transition or drained_workers):
            reply = Refused(self._scale_error) if self._scale_error else Scaled(len(self.workers))
            self._send_scale_reply(reply)
            self._send_scale_reply = None
            self._joining_workers = []
        return drained_workers

    def _scale_up(self, added_count: int) -> None:
        self._publish_event(ScaleUp(group=WORKER_GROUP_NAME, delta=added_count, time_ns=time.time_ns()))
        try:
            for _ in range(added_count):
                self._joining_workers.append(self.add_worker())
        except OSError as error:
            self._fail_scale_up("could not start", f"a new worker could not start: {error.strerror}")

    def _scale_down(self, worker_count: int) -> None:
        """Drain all but `worker_count` workers: the crash-looping ones first, and then the newest."""
        for worker in sorted(self.workers, key=lambda worker: worker.is_crash_looping)[worker_count:]:
            worker.is_draining = True
            now_ns = time.time_ns()
            event = ScaleDown(
                group=WORKER_GROUP_NAME,
                member=worker.name,
                time_ns=now_ns,
                expected_removal_ns=now_ns + self._handover_timeout_ns,
            )
            self._publish_event(event)

    def _fail_scale_up(self, reason: str, error: str) -> None:
        if self._scale_error is not None:  # Publish one event per request, however many workers fail.
            return
        self._scale_error = error
        event = ScaleUpFailed(
            group=WORKER_GROUP_NAME,
            reason=reason,
            error=error,
            resource=self._resource.name,
            resource_type=self._resource.model,
            time_ns=time.time_ns(),
        )
        self._publish_event(event)

    def _fail_scale_down(self, reason: str) -> None:
        self._scale_error = reason
        self._publish_event(ScaleDownFailed(group=WORKER_GROUP_NAME, reason=reason, time_ns=time.time_ns()))
