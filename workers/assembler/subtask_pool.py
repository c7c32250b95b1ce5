"""A node pool that buffers the subtask records of open tasks, in one linked list per task.

Begin and end records are paired only when the task ends. Across streams they arrive in any order, so
branching on the op at arrival would often be mispredicted. Within one task they mostly alternate.
"""

from tasktap.jit.compiler import Array, StructElement, inline, uint32
from tasktap.jit.intrinsics import unlikely
from tasktap.schemas.records import make_dtype
from tasktap.shm.memory import allocate_sparse_array

# As in the task table, node indexes start at 1, and a list is circular and identified by its tail.
SUBTASK_NODE_DTYPE = make_dtype(
    24,
    time_ns=("i8", 0),
    type=("u4", 8),  # 0 once the node is free.
    next_index=("u4", 12),
    subtask=("u2", 16),
    op=("u1", 18),
    # Fields of node 0, which is the pool's header.
    max_allocated_index=("i8", 0),
    free_list_head=("u4", 12),
)


def create_node_pool(capacity: int) -> Array:
    return allocate_sparse_array(capacity + 1, SUBTASK_NODE_DTYPE)


def get_used_nodes(nodes: Array) -> Array:
    return nodes[: nodes["max_allocated_index"][0] + 1]


@inline
def append_subtask_record(nodes: Array, task: StructElement, record: StructElement) -> bool:
    """Append `record` to the subtask list of `task`. Returns False if the pool is full."""
    header = nodes[0]
    index = header["free_list_head"]
    if unlikely(index == 0):
        if header["max_allocated_index"] + 1 == len(nodes):
            return False
        header["max_allocated_index"] += 1
        index = uint32(header["max_allocated_index"])
    node = nodes[index]
    tail_index = task["subtask_tail"]
    header["free_list_head"] = node["next_index"]
    node["time_ns"] = record["time_ns"]
    node["type"] = record["type"]
    node["subtask"] = record["subtask"]
    node["op"] = record["op"]
    node["next_index"] = index
    previous_node = nodes[tail_index if tail_index else index]
    node["next_index"] = previous_node["next_index"]
    previous_node["next_index"] = index
    task["subtask_tail"] = index
    task["subtask_record_count"] += 1
    return True


@inline
def release_subtask_records(nodes: Array, task: StructElement) -> int:
    """Free the subtask list of `task`, and return the index of its first node.

    The nodes remain readable until the next `append_subtask_record`.
    """
    tail_node = nodes[task["subtask_tail"]]
    head_index = tail_node["next_index"]
    tail_node["next_index"] = nodes[0]["free_list_head"]
    nodes[0]["free_list_head"] = head_index
    return head_index  # type: ignore[no-any-return]
