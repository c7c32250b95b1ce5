"""Callbacks that run when a given task completes."""

import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from tasktap.client.batch import Task, TaskBatch, TaskRowArray

# A task key is `stream << _ID_BITS | task`.
_ID_BITS = 32
_MAX_ID = 2**_ID_BITS - 1


@dataclass(eq=False)
class Watch:
    """A callback that is waiting for a task."""

    callback: Callable[[Task], object]
    once: bool
    channel: int | None
    _unregister: Callable[[Watch], None]
    is_active: bool = True

    def cancel(self) -> None:
        if self.is_active:
            self.is_active = False
            self._unregister(self)


class WatchRegistry:
    """The active watches of one subscription. It is true while it has any."""

    def __init__(self) -> None:
        self._watches_by_device: dict[int, dict[int, list[Watch]]] = {}  # The inner key is a task key.
        self._keys_added_since_search: set[int] = set()

    def __bool__(self) -> bool:
        return any(self._watches_by_device.values())

    def add_watch(
        self,
        device: int,
        stream: int,
        task: int,
        callback: Callable[[Task], object],
        *,
        once: bool,
        channel: int | None,
    ) -> Watch:
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise TypeError(f"the callback must be a plain function, not {callback!r}")
        device = operator.index(device)
        stream = operator.index(stream)
        task = operator.index(task)
        if not (0 <= stream <= _MAX_ID and 0 <= task <= _MAX_ID):
            raise ValueError(f"stream={stream} and task={task} must each be from 0 to {_MAX_ID}")
        watches_by_key = self._watches_by_device.setdefault(device, {})
        task_key = stream << _ID_BITS | task

        def unregister_watch(watch: Watch) -> None:
            watches_by_key[task_key].remove(watch)
            if not watches_by_key[task_key]:
                del watches_by_key[task_key]
                self._keys_added_since_search.discard(task_key)

        watch = Watch(callback=callback, once=once, channel=channel, _unregister=unregister_watch)
        watches_by_key.setdefault(task_key, []).append(watch)
        self._keys_added_since_search.add(task_key)
        return watch

    def iter_due_callbacks(self, batch: TaskBatch) -> Iterator[tuple[Watch, Task]]:
        """Yield each watch that a task of `batch` triggers. Only watched rows are converted to objects.

        The caller runs each callback before it resumes the iterator, so a callback can add or cancel watches.
        """
        watches_by_key = self._watches_by_device.get(batch.device)
        if not watches_by_key:
            return
        rows = batch.to_numpy()
        row_keys = rows["stream"].astype(np.uint64) << np.uint64(_ID_BITS) | rows["task"]
        while watches_by_key and len(rows):
            searched_keys = set(watches_by_key)
            self._keys_added_since_search.clear()
            row_indexes = np.flatnonzero(np.isin(row_keys, np.fromiter(searched_keys, np.uint64)))
            tasks = batch.build_tasks(row_indexes + len(batch.to_numpy()) - len(rows))
            for task, end_index in zip(tasks, _find_task_end_indexes(rows, row_indexes), strict=True):
                for watch in list(watches_by_key.get(task.stream << _ID_BITS | task.task, ())):
                    if watch.is_active and watch.channel in (None, batch.channel):
                        if watch.once:
                            watch.cancel()
                        yield watch, task
                if not self._keys_added_since_search <= searched_keys:
                    # A callback has added a watch for another key, so search the remaining rows again.
                    rows = rows[end_index:]
                    row_keys = row_keys[end_index:]
                    break
            else:
                return


def _find_task_end_indexes(rows: TaskRowArray, row_indexes: npt.NDArray[np.intp]) -> list[int]:
    """For each task among `row_indexes`, return the index that follows the row of its last subtask."""
    if not len(row_indexes):
        return []
    is_task = rows["subtask"][row_indexes] < 0
    last_row_indexes = row_indexes[np.append(is_task[1:], True)]
    end_indexes: list[int] = (last_row_indexes + 1).tolist()
    return end_indexes
