/* A fake libcuda.so.1: the driver functions that injection needs, and a launcher that needs no GPU. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

void (*fake_tracer)(int kind, uint32_t device, const char *name, uint64_t bytes, uint64_t duration_ns);
static int is_initialized;

CUresult cuInit(unsigned flags) {
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    int (*initialize)(void) = library ? dlsym(library, "InitializeInjection") : NULL;
    is_initialized = !path || (initialize && initialize() == 1);
    return is_initialized ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = 100 + ordinal;
    if (!is_initialized)
        return CUDA_ERROR_NOT_INITIALIZED;
    return ordinal < 8 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetPCIBusId(char *text, int size, CUdevice device) {
    snprintf(text, size, "FA4E:%02X:00.0", device);
    return CUDA_SUCCESS;
}

static uint64_t read_clock_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

/* Each launch keeps the calling thread busy for `launch_ns`, and uses the next entry of `names`. */
void fake_launch(int kind, uint32_t device, const char **names, int name_count, uint64_t count,
                 uint64_t bytes, uint64_t duration_ns, uint64_t launch_ns) {
    for (uint64_t index = 0; index < count; index++) {
        uint64_t end_ns = launch_ns ? read_clock_ns() + launch_ns : 0;
        while (end_ns && read_clock_ns() < end_ns) {
        }
        if (fake_tracer)
            fake_tracer(kind, device, names[index % name_count], bytes ? bytes + index : 0, duration_ns);
    }
}
