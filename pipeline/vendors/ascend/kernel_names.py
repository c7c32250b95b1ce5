"""Classification of Ascend tasks by kernel name and by task type."""

import functools
import re

from tasktap.schemas.wire import Kind

# The capture decoder matches these in compiled code, so they are lower-case prefixes and not patterns.
HCCL_PREFIXES = (
    "hcom",
    "hccl",
    # Collectives that run on the vector cores.
    "aiv_all_",
    "aiv_reduce_scatter",
    "aiv_broadcast",
    # Collectives that run on the AI CPU.
    *(
        f"{collective}aicpukernel"
        for collective in (
            "allreduce",
            "allgather",
            "alltoall",
            "alltoallv",
            "alltoallvc",
            "batchsendrecv",
            "broadcast",
            "receive",
            "reduce",
            "reducescatter",
            "scatter",
            "send",
        )
    ),
)

_ASCEND_TYPE_RULES = (
    (Kind.COMPUTE, re.compile(r"KERNEL|FFTS_PLUS|STARS_COMMON|(MIX_)?AI[CV_]|FUSION|DSA")),
    (Kind.COMMUNICATION, re.compile(r"RDMA|ROCCE|UBDMA|CCU_|REDUCE_ASYNC")),
    (Kind.COPY, re.compile(r"MEMCPY|SDMA|PCIE_DMA|ASYNCDMA")),
    (Kind.SYNC, re.compile(r"(?i).*(EVENT|NOTIFY|WAIT|BARRIER|CAPTURE_RECORD)")),
)


@functools.lru_cache(maxsize=4096)
def classify_ascend_type(type_name: str) -> Kind:
    """Return the kind of a hardware, runtime or subtask type, in a capture or from the driver."""
    return next((kind for kind, rule in _ASCEND_TYPE_RULES if rule.match(type_name)), Kind.OTHER)
