"""Atomic replacement of multi-part state in shared memory."""

from collections.abc import Sequence

from tasktap.shm.memory import BytesLike, memory_fence

_WORD_BYTES = 8


class DoubleBuffer:
    """Multi-part state that a single writer replaces atomically, even if it is killed during a commit.

        | generation | slot 0 part lengths | slot 1 part lengths | slot 0 parts | slot 1 parts |

    A commit fills the inactive slot and then increments the generation, whose lowest bit selects the
    active slot. Generation 0 means that nothing has been committed.
    """

    def __init__(self, memory: memoryview, capacities: Sequence[int]) -> None:
        """`capacities` is the maximum size of each part in bytes."""
        self._part_count = len(capacities)
        header_bytes = _WORD_BYTES * (1 + 2 * self._part_count)
        header = memory[:header_bytes].cast("q")
        self._generation = header[:1]
        self._part_lengths = header[1:]
        self._part_buffers = []
        offset = header_bytes
        for capacity in (*capacities, *capacities):
            self._part_buffers.append(memory[offset : offset + capacity])
            offset += capacity
        if offset > len(memory):
            raise ValueError(f"the double buffer needs {offset} bytes, but memory has only {len(memory)}")

    @property
    def generation(self) -> int:
        return self._generation[0]

    def commit(self, parts: Sequence[BytesLike], *, append_only: Sequence[int] = ()) -> None:
        """Replace the state with `parts`.

        `append_only` lists the indexes of parts that have only been appended to since the second-to-last
        commit. Only their new bytes are copied.
        """
        slot_start = (self.generation + 1) % 2 * self._part_count
        memory_fence()
        for index, part in enumerate(parts):
            unchanged_bytes = self._part_lengths[slot_start + index] if index in append_only else 0
            self._part_buffers[slot_start + index][unchanged_bytes : len(part)] = part[unchanged_bytes:]
            self._part_lengths[slot_start + index] = len(part)
        memory_fence()
        self._generation[0] += 1

    def read(self, part_count: int | None = None) -> list[bytes] | None:
        """Return a copy of the first `part_count` parts (default: all) of the last commit, if there is one.

        Any process may call this. The copy is retried if a commit completes during it.
        """
        while generation := self.generation:
            memory_fence()
            slot_start = generation % 2 * self._part_count
            indexes = range(slot_start, slot_start + (part_count or self._part_count))
            parts = [bytes(self._part_buffers[index][: self._part_lengths[index]]) for index in indexes]
            memory_fence()
            if generation == self.generation:
                return parts
        return None
