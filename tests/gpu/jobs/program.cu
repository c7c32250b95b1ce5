/* A CUDA program with a static runtime and no CUPTI of its own. usage: program SCENARIO */
#include <cassert>
#include <cstdio>
#include <string>
#include <unistd.h>

__global__ void short_kernel() {}

__global__ void failing_kernel(int value) {
    assert(value);
}

__global__ void spin_kernel(unsigned long long duration_ns) {
    unsigned long long start_ns, now_ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start_ns));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now_ns));
    } while (now_ns - start_ns < duration_ns);
}

static void launch_short_kernels(int count, cudaStream_t stream = 0) {
    for (int index = 0; index < count; index++)
        short_kernel<<<1, 1, 0, stream>>>();
}

static void replay_graph(int node_count, int replay_count) {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaStreamCreate(&stream);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    launch_short_kernels(node_count, stream);
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&executable, graph);
    for (int index = 0; index < replay_count; index++)
        cudaGraphLaunch(executable, stream);
}

int main(int, char **arguments) {
    std::string scenario = arguments[1];
    cudaError_t error = cudaSuccess;
    if (scenario == "reset") {
        launch_short_kernels(1000);
        cudaDeviceSynchronize();
        cudaDeviceReset();
        launch_short_kernels(1000);
        error = cudaDeviceSynchronize();
    } else if (scenario == "burst") {
        replay_graph(1000, 1000);
        error = cudaDeviceSynchronize();
    } else if (scenario == "unfinished") {
        launch_short_kernels(10);
        spin_kernel<<<1, 1>>>(2000000000);
        launch_short_kernels(5);
        usleep(500000);
    } else if (scenario == "assertion") {
        launch_short_kernels(10);
        cudaDeviceSynchronize();
        failing_kernel<<<1, 1>>>(0);
        error = cudaDeviceSynchronize();
        usleep(200000);
    } else if (scenario == "idle") { /* It never synchronizes, and exits when its standard input closes. */
        launch_short_kernels(10);
        getchar();
    } else if (scenario == "busy") { /* 5 s of work, launched at once. */
        for (int index = 0; index < 500; index++)
            spin_kernel<<<1, 1>>>(10000000);
        error = cudaDeviceSynchronize();
    } else if (scenario == "steps") { /* 100 steps of 20 ms. */
        for (int index = 0; index < 20000; index++) {
            spin_kernel<<<1, 1>>>(100000);
            if (index % 200 == 199)
                error = cudaDeviceSynchronize();
        }
    }
    printf("{\"error\": \"%s\"}\n", cudaGetErrorName(error));
}
