"""Access to a channel's shared memory: the ring, the history and double-buffered checkpoints.

`tasktap.schemas.shared_memory` describes the layout.
"""
