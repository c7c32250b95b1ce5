"""Kernel kinds, for names in the form that each library's source code gives them."""

import re

import pytest

from tasktap import Kind, TasktapError
from tasktap.schemas.settings import KernelPatterns, make_settings
from tasktap.sources.ascend.dictionary import FIRST_NAME_ENTRY, build_dictionary
from tasktap.sources.kernel_classifier import DEFAULT_KERNEL_CLASSIFIER, get_kernel_classifier

GPU_COMMUNICATION_NAMES = [
    "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)",
    "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclDevComm*, unsigned long, ncclWork*)",
    "ncclSymkDevKernel_AllGather_LL(ncclSymkDevWorkArgs4K)",
    "_Z22ncclDevKernel_SendRecvP11ncclDevComm",
    "void (anonymous namespace)::oneRankReduce<FuncPreMulSum<float> >(void*)",
    "rccl_main_kernel(ncclDevComm*)",
    "mscclKernel_Sum_half_LL_false(ncclDevComm*)",
    "nvshmemi_proxy_rma_entrypoint(void*, void*)",
    "void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)",
    "void fcollect_on_stream_kernel<char>(int, char*)",
    "void rdxn_on_stream_kernel<float, (rdxn_ops)5>(int, float*)",
    "void deep_ep::intranode::dispatch<8, 768>(int4*)",
    "void deep_ep::ep::hybrid_combine_impl<true>(int4*)",
    "std::enable_if<true, void>::type deep_ep::combine<1>(int)",
    "void dpsk::ep::internode::cached_notify<false>(int)",
    "_ZN4dpsk2ep9internode8dispatchILb0ELi8EEEvP4int4",
    "void vllm::cross_device_reduce_1stage<__half, 8>(vllm::RankData*)",
    "void vllm::mnnvl_multimem_barrier_kernel<8>(int)",
    "void quickreduce::allreduce_prototype_twoshot<Kernel, __half>(__half const*)",
    "void tensorrt_llm::kernels::oneShotAllReduceKernel<__half, 8>(AllReduceParams)",
    "void tensorrt_llm::kernels::ar_fusion::allreduce_fusion_kernel_oneshot_lamport<1>(int)",
    "void tensorrt_llm::kernels::reduce_fusion::one_shot_prenorm_all_reduce_norm_kernel<__half>(int)",
    "void tensorrt_llm::kernels::ub::userbuffers_fp16_sum_inplace_gpu_mc<__half, 8>(int)",
    "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(int const*)",
    "void (anonymous namespace)::two_shot_all_reduce_kernel<float>(float*)",
]
GPU_COMPUTE_NAMES = [
    "triton_poi_fused_all_reduce_3",
    "triton_per_fused_add_reduce_scatter_tensor_wait_tensor_7",
    "triton_poi_fused_deep_ep_dispatch_mul_2",
    "void at::native::reduce_kernel<512, 1>(AllReduceOp)",
    "_Z12scale_kernelP11ncclDevComm",
    "_ZN2at6native6kernelI11AllReduceOpEEvv",
    "void dpsk::gemm::fp8_gemm_kernel<7168u>(dpsk::ep::Meta*)",
    "void cdpsk::ep::CUB_200::DeviceScanByKeyKernel<int>(int*)",
    "void deep_ep::cub::CUB_200_SM_900::DeviceScanKernel<int>(int*)",
    "void tensorrt_llm::kernels::reduce_fusion::rms_norm_kernel<__half>(AllReduceParams)",
    "all_gather_matmul_kernel",
    "rms_norm_post_all_gather",
    "small_reduce_kernel",
    "",
]
KIND_BY_ASCEND_NAME = {
    "hcom_allReduce__503_0_1": Kind.COMMUNICATION,
    "HcclLaunchAicpuKernel": Kind.COMMUNICATION,
    "allreduceAicpuKernel": Kind.COMMUNICATION,
    "aiv_all_reduce_float": Kind.COMMUNICATION,
    "aiv_add": Kind.COMPUTE,
    "EyeAicpu": Kind.COMPUTE,
    "AllGatherMatmul": Kind.COMPUTE,
    "ReduceSum": Kind.COMPUTE,
    "hco": Kind.COMPUTE,
}


@pytest.mark.parametrize("name", GPU_COMMUNICATION_NAMES)
def test_classify_kernel_returns_communication_for_library_kernels(name):
    assert DEFAULT_KERNEL_CLASSIFIER.classify_kernel(name, "gpu") is Kind.COMMUNICATION


@pytest.mark.parametrize("name", GPU_COMPUTE_NAMES)
def test_classify_kernel_returns_compute_if_name_only_mentions_a_collective(name):
    assert DEFAULT_KERNEL_CLASSIFIER.classify_kernel(name, "gpu") is Kind.COMPUTE


@pytest.mark.parametrize(
    ("patterns", "overrides"),
    [
        (KernelPatterns(), {}),
        (
            KernelPatterns(communication=("Matmul",), compute=("_float$",)),
            {"AllGatherMatmul": Kind.COMMUNICATION, "aiv_all_reduce_float": Kind.COMPUTE},
        ),
    ],
)
def test_capture_dictionary_and_classifier_agree_on_ascend_names(patterns, overrides):
    expected = KIND_BY_ASCEND_NAME | overrides
    classifier = get_kernel_classifier(patterns)
    lines = "".join(f"{name_hash}:{name}\n" for name_hash, name in enumerate(expected, 1)).encode()
    kinds = build_dictionary(lines, b"", has_wide_ids=False, classifier=classifier).kinds[FIRST_NAME_ENTRY:]
    assert dict(zip(expected, kinds.tolist(), strict=False)) == expected
    assert {name: classifier.classify_kernel(name, "ascend") for name in expected} == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"communication": ["a("]}, "kernel_kinds.communication: 'a(' is not a valid regular expression"),
        ({"compute": ["*gemm*"]}, "kernel_kinds.compute: '*gemm*' is not a valid regular expression"),
        ({"compute": ["a|"]}, "kernel_kinds.compute: 'a|' matches the empty string"),
        ({"compute": "gemm"}, "kernel_kinds.compute: expected array, got str"),
        ({"comms": ["a"]}, "kernel_kinds: object contains unknown field comms"),
        ({"compute": ["a"] * 257}, "patterns in kernel_kinds.compute must be from 0 to 256"),
    ],
)
def test_invalid_pattern_error_names_the_setting(table, message):
    with pytest.raises(TasktapError, match=re.escape(message)):
        make_settings({"kernel_kinds": table})
