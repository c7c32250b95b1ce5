/* With -DPROFAPI this is a fake libprofapi.so. Otherwise it is a fake libruntime.so, which notifies
 * libprofapi.so of each device that a job opens. */
#include <stdbool.h>
#include <stdint.h>

int32_t MsprofNotifySetDevice(uint32_t chip, uint32_t device, bool is_open);

#ifdef PROFAPI
uint64_t fake_open_devices;

int32_t MsprofNotifySetDevice(uint32_t chip, uint32_t device, bool is_open) {
    fake_open_devices = (fake_open_devices & ~(1ull << device)) | (uint64_t)is_open << device;
    return 0;
}
#else
int fake_set_device(uint32_t driver_device) {
    return MsprofNotifySetDevice(0, driver_device, true);
}
#endif
