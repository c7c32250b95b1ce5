"""Recognizes the kernels of GPU communication libraries. This includes the ROCm ports, for PyTorch traces."""

import re

# Each is searched for in the lower-case function name, with its namespaces and without its arguments.
_PATTERN_BY_GPU_LIBRARY = {
    "NCCL, RCCL and MSCCL": r"(?<![a-z])(?:[nr]ccl|msccl)|onerankreduce",
    "NVSHMEM and rocSHMEM": (
        r"(?<![a-z])(?:nv|roc)shmem|(?:barrier|broadcast|fcollect|rdxn|sync)_on_stream_kernel"
    ),
    # DeepSeek's own builds use the second namespace.
    "DeepEP": r"(?<![a-z])(?:deep_ep|dpsk::ep::)",
    "vLLM": r"cross_device_reduce|quickreduce::|mnnvl_|minimax_reduce_",
    "TensorRT-LLM and Transformer Engine": r"userbuffers_|moea2a(?:dispatch|combine)",
}
_GPU_LIBRARY_PATTERN = re.compile("|".join(_PATTERN_BY_GPU_LIBRARY.values()))
# Custom collectives, including most of vLLM's, TensorRT-LLM's and PyTorch's, are named for their operation.
_COLLECTIVE_PATTERN = re.compile(r"(?<!sm)all_?(?:reduce|gather|to_?all|2all)|reduce_?scatter")
# Inductor names a kernel for the graph nodes around it, and CUB takes the namespace of its caller.
_GENERATED_KERNEL_PATTERN = re.compile(r"^triton_(?:[a-z]{3}_)?fused|(?<![a-z])cub(?:_[0-9a-z_]{1,80})?::")
# A matrix multiplication that is fused with a collective, or a kernel that runs before or after one.
_ADJACENT_COMPUTE_PATTERN = re.compile(r"gemm|matmul|(?:pre|post|before|after)_?(?:all|reduce_?scatter)")
# A templated return type, such as `std::enable_if<true, void>::type`, precedes the name.
_FUNCTION_NAME_PATTERN = re.compile(r"(?:[\w:]++<.*?>::type )?((?:\(anonymous namespace\)|[^<(]+)*+)")
_MANGLED_PREFIX_PATTERN = re.compile(r"_ZN?")
_MANGLED_LENGTH_PATTERN = re.compile(r"L?([0-9]{1,5})")


def is_gpu_communication_kernel(name: str) -> bool:
    function_name = _extract_function_name(name).lower()
    if _GPU_LIBRARY_PATTERN.search(function_name):
        return not _GENERATED_KERNEL_PATTERN.search(function_name)
    if _COLLECTIVE_PATTERN.search(function_name):
        return not (
            _GENERATED_KERNEL_PATTERN.search(function_name) or _ADJACENT_COMPUTE_PATTERN.search(function_name)
        )
    return False


def _extract_function_name(name: str) -> str:
    """Return the qualified function name without template or function arguments, which can name any type."""
    if not (prefix := _MANGLED_PREFIX_PATTERN.match(name)):
        return _FUNCTION_NAME_PATTERN.match(name)[1]  # type: ignore[index]
    identifiers = []
    offset = prefix.end()
    while length := _MANGLED_LENGTH_PATTERN.match(name, offset):
        offset = length.end() + int(length[1])
        identifiers.append(name[length.end() : offset])
        if prefix[0] == "_Z":  # The name is not nested, so its parameter types follow.
            break
    return "::".join(identifiers)
