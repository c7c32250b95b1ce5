"""State that survives the restart of an observer process."""

import msgspec

from tasktap.schemas import wire
from tasktap.shm.double_buffer import DoubleBuffer

_SLOT_OVERHEAD_BYTES = 64  # Covers the header of a `DoubleBuffer`.


class Checkpoint[State]:
    """One value in shared memory. A process that is killed during `save` leaves the previous value intact."""

    def __init__(self, memory: memoryview, state_type: type[State]) -> None:
        """`memory` must be zeroed before its first use. An encoded value can fill almost half of it."""
        self._buffer = DoubleBuffer(memory, [len(memory) // 2 - _SLOT_OVERHEAD_BYTES])
        self._state_type = state_type

    def load(self) -> State | None:
        """Return a copy of the last saved value, or None if none was saved."""
        parts = self._buffer.read()
        if parts is None:
            return None
        return msgspec.msgpack.decode(parts[0], type=self._state_type)

    def save(self, state: State) -> None:
        self._buffer.commit([wire.encode(state)])
