"""The hash and type dictionaries of a synthetic capture."""

import numpy as np
import numpy.typing as npt

from tasktap.schemas.source_plans import SyntheticWorkload
from tasktap.sources.ascend import formats
from tasktap.sources.synthetic import training

TRACK_RECORD_TYPE = 802
EXPAND_RECORD_TYPE = 804
# It is odd, so that multiplication by it maps distinct 64-bit values to distinct values.
HASH_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)

_OPERATOR_NAMES = ("MatMul", "Add", "RmsNorm", "FlashAttention", "Mul", "Cast", "Softmax", "hcom_allReduce")


def is_collective_name(name_indexes: npt.NDArray[np.int64]) -> npt.NDArray[np.bool_]:
    is_collective: npt.NDArray[np.bool_] = name_indexes % len(_OPERATOR_NAMES) == len(_OPERATOR_NAMES) - 1
    return is_collective


def compute_name_hashes(name_indexes: npt.NDArray[np.int64], *, is_operator: bool) -> npt.NDArray[np.uint64]:
    """Return the nonzero hash of each kernel name, or of each operator name if `is_operator`."""
    offset = 2 if is_operator else 1
    return (2 * name_indexes + offset).view(np.uint64) * HASH_MULTIPLIER


def generate_hash_dictionary(workload: SyntheticWorkload) -> bytes:
    if workload.training:
        return _format_hash_lines(training.KERNEL_NAMES, is_operator=False)
    text = _format_hash_lines(_generate_names(workload, infix=""), is_operator=False)
    if workload.operators:
        text += _format_hash_lines(_generate_names(workload, infix="op"), is_operator=True)
    return text


def generate_type_dictionary() -> bytes:
    runtime_type_names = formats.RUNTIME_TYPE_NAMES | {
        TRACK_RECORD_TYPE: "task_track",
        EXPAND_RECORD_TYPE: "expand_stream_spec",
    }
    lines = [f"{formats.RUNTIME_LEVEL}_{type_id}:{name}\n" for type_id, name in runtime_type_names.items()]
    lines.append(f"{formats.NODE_LEVEL}_{formats.LAUNCH_TYPE}:launch\n")
    return "".join(lines).encode()


def _generate_names(workload: SyntheticWorkload, *, infix: str) -> list[str]:
    return [
        f"{_OPERATOR_NAMES[index % len(_OPERATOR_NAMES)]}_{infix}{index}".ljust(workload.name_bytes, "_")
        for index in range(workload.names)
    ]


def _format_hash_lines(names: list[str], *, is_operator: bool) -> bytes:
    hashes = compute_name_hashes(np.arange(len(names)), is_operator=is_operator).tolist()
    return "".join(f"{name_hash}:{name}\n" for name_hash, name in zip(hashes, names, strict=True)).encode()
