"""Runs one seeded workload, and prints the Unix times between which its steps ran.

usage: workloads.py NAME [TRACE]

With TRACE, it runs under torch.profiler and saves the trace there. Compilation and autotuning, whose kernels
vary between runs, end before the interval starts.
"""

import contextlib
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl

STEP_COUNT = 20
WARMUP_STEP_COUNT = 4
MARGIN_SECONDS = 0.1


def build_optimizer_step(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def run_step(inputs):
        optimizer.zero_grad()
        loss = model(inputs.cuda(non_blocking=True)).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()

    return run_step


def build_perceptron():
    return torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 8)).cuda()


def build_training_step():
    layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Conv1d(32, 64, 1), torch.nn.TransformerEncoder(layer, 4)).cuda()
    run_step = build_optimizer_step(model)
    return lambda: run_step(torch.randn(16, 32, 256))


def build_compiled_step():
    run_step = build_optimizer_step(torch.compile(build_perceptron(), mode="reduce-overhead"))
    return lambda: run_step(torch.randn(64, 256))


def build_loader_step():
    """Each step forks two workers from a process that has used the GPU."""
    run_step = build_optimizer_step(build_perceptron())
    loader = torch.utils.data.DataLoader(
        torch.randn(256, 256), batch_size=32, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    return lambda: [run_step(batch) for batch in loader]


def build_jax_step():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # Autotuning selects kernels by their timing.
    import jax

    def compute_loss(weights, inputs):
        for layer in weights:
            inputs = jax.numpy.tanh(inputs @ layer)
        return (inputs**2).mean()

    compute_gradient = jax.jit(jax.grad(compute_loss))
    weights = [jax.random.normal(jax.random.key(seed), (256, 256)) for seed in range(6)]
    return lambda: jax.device_get(compute_gradient(weights, weights[0]))


@triton.jit
def increment_values(pointer, block_size: tl.constexpr):
    offsets = tl.program_id(0) * block_size + tl.arange(0, block_size)
    tl.store(pointer + offsets, tl.load(pointer + offsets) + 1)


def build_triton_step():
    values = torch.zeros(4096, device="cuda")
    return lambda: [increment_values[(4,)](values, 1024) for _ in range(50)]


def build_threads_step():
    """Each step starts eight threads, and each thread launches on its own stream."""

    def launch_kernels(values):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(100):
                values.add_(1)

    tensors = [torch.zeros(1024, device="cuda") for _ in range(8)]

    def run_step():
        with ThreadPoolExecutor(len(tensors)) as executor:
            list(executor.map(launch_kernels, tensors))

    return run_step


def build_capture_step():
    """The tap flushes during the capture, where an unsafe CUDA call from any thread would invalidate it."""
    values = torch.zeros(1024, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="global"):
        for _ in range(100):
            values.add_(1)
            time.sleep(0.005)
    return graph.replay


def run_steps(run_step, step_count):
    for _ in range(step_count):
        run_step()
    torch.cuda.synchronize()
    time.sleep(MARGIN_SECONDS)
    boundary_ns = time.time_ns()
    time.sleep(MARGIN_SECONDS)
    return boundary_ns


def main(name, trace_path=None):
    torch.manual_seed(0)
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with profiler if trace_path else contextlib.nullcontext():
        run_step = globals()[f"build_{name}_step"]()
        start_ns = run_steps(run_step, WARMUP_STEP_COUNT)
        end_ns = run_steps(run_step, STEP_COUNT)
    if trace_path:
        profiler.export_chrome_trace(trace_path)
    print(json.dumps({"start_ns": start_ns, "end_ns": end_ns}))


if __name__ == "__main__":
    main(*sys.argv[1:])
