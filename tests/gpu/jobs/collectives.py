"""One of three NCCL ranks on one GPU. Rank 1 is late for an all-reduce, and for a graph replay of one.

usage: collectives.py STORE_PATH

It prints the Unix time at which each phase started.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as distributed

DELAY_SECONDS = 2


def main(store_path):
    rank = int(os.environ["RANK"])
    # NCCL refuses two ranks on one GPU unless their host ids differ. They then communicate over sockets.
    os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    distributed.init_process_group("nccl", f"file://{store_path}", rank=rank, world_size=3)
    values = torch.ones(1024, device="cuda")
    graph = torch.cuda.CUDAGraph()
    phase_times = {}

    def run_phase(name, launch, count, *, is_late=False):
        phase_times[name] = time.time_ns()
        if is_late and rank == 1:
            time.sleep(DELAY_SECONDS)
        for _ in range(count):
            launch()
        torch.cuda.synchronize()
        time.sleep(0.2)  # The plugin's last calls come from another thread.

    def reduce_values():
        distributed.all_reduce(values)

    def capture_graph():
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            reduce_values()

    run_phase("eager", reduce_values, 2)
    run_phase("late", reduce_values, 1, is_late=True)
    run_phase("capture", capture_graph, 1)
    run_phase("replay", graph.replay, 3)
    run_phase("late_replay", graph.replay, 1, is_late=True)
    run_phase("after", reduce_values, 1)
    phase_times["exit"] = time.time_ns()
    assert values[0].item() == 3**8
    graph.reset()
    distributed.destroy_process_group()
    print(json.dumps(phase_times))


if __name__ == "__main__":
    main(*sys.argv[1:])
