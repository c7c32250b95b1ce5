"""Bindings to libascend_hal.so. Any call into it may block for a minute, or crash the process."""

import ctypes
import functools
from ctypes import POINTER, byref, c_int, c_int64, c_uint32, c_void_p

from tasktap.schemas.errors import TasktapError
from tasktap.vendors.ascend.libraries import load_ascend_library

LIBRARY_NAME = "libascend_hal.so"
DEFAULT_LIBRARY_PATH = "/usr/local/Ascend/driver/lib64/driver:/usr/local/Ascend/driver/lib64/common"
TASK_LOG_CHANNEL = 50  # CHANNEL_STARS_SOC_LOG_BUFFER
DRIVER_BUFFER_BYTES = (4 << 20) - 4096  # The size of the library's buffer for each channel.
ERROR_INVALID_VALUE = 3
ERROR_NOT_SUPPORTED = 0xFFFE
_MAX_DEVICES = 4096
_MAX_POLL_RESULTS = 160
_POLL_TIMEOUT_SECONDS = 1
# The fallback for drivers too old to report the frequency. DeviceClock measures the actual one.
_DEFAULT_COUNTER_HZ = 50_000_000

# Arguments of halGetDeviceInfo.
_MODULE_SYSTEM = 0
_INFO_TYPE_VERSION = 1
_INFO_TYPE_SYSTEM_COUNTER = 13
_INFO_TYPE_SYSTEM_COUNTER_KHZ = 25

# The `user_data` of prof_drv_start is an array of switches, each of which enables one kind of record.
_SWITCH_COUNT = 11
_TASK_SWITCH_INDEX = 0
_SUBTASK_SWITCH_INDEX = 6


class _LogStartParameters(ctypes.Structure):
    _fields_ = (
        ("channel_type", c_uint32),
        ("sample_period", c_uint32),
        ("real_time", c_uint32),
        ("user_data", c_void_p),
        ("user_data_size", c_uint32),
    )


_ARGUMENT_TYPES_BY_FUNCTION = {
    "drvGetDevNum": [POINTER(c_uint32)],
    "drvGetDevIDs": [POINTER(c_uint32), c_uint32],
    "halGetDeviceInfo": [c_uint32, c_int, c_int, POINTER(c_int64)],
    "prof_drv_start": [c_uint32, c_uint32, POINTER(_LogStartParameters)],
    "prof_stop": [c_uint32, c_uint32],
    "prof_channel_poll": [POINTER(c_uint32), c_int, c_int],
    "prof_channel_read": [c_uint32, c_uint32, c_void_p, c_uint32],
    "halProfDataFlush": [c_uint32, c_uint32, POINTER(c_uint32)],
}


class DriverError(TasktapError):
    def __init__(self, function_name: str, code: int) -> None:
        super().__init__(f"the Ascend driver's {function_name} returned {code}")
        self.code = code


class AscendHal:
    def __init__(self) -> None:
        try:
            self._library = load_ascend_library(LIBRARY_NAME)
            for function_name, argument_types in _ARGUMENT_TYPES_BY_FUNCTION.items():
                getattr(self._library, function_name).argtypes = argument_types
        except OSError as error:
            raise TasktapError(
                f"cannot load the Ascend driver ({error}); install it, "
                f"and add {DEFAULT_LIBRARY_PATH} to LD_LIBRARY_PATH"
            ) from None
        except AttributeError as error:
            raise TasktapError(f"the Ascend driver is too old ({error}); update it") from None

    def list_devices(self) -> list[int]:
        device_count = c_uint32()
        self._call_function("drvGetDevNum", byref(device_count))
        device_ids = (c_uint32 * min(device_count.value, _MAX_DEVICES))()
        if device_ids:
            self._call_function("drvGetDevIDs", device_ids, len(device_ids))
        return list(device_ids)

    def get_chip(self, device: int) -> int:
        return self._get_device_info(device, _INFO_TYPE_VERSION) >> 8 & 0xFF

    def read_ticks(self, device: int) -> int:
        return self._get_device_info(device, _INFO_TYPE_SYSTEM_COUNTER)

    def get_nominal_hz(self, device: int) -> int:
        try:
            return (
                max(self._get_device_info(device, _INFO_TYPE_SYSTEM_COUNTER_KHZ), 0) * 1000
                or _DEFAULT_COUNTER_HZ
            )
        except DriverError:
            return _DEFAULT_COUNTER_HZ

    def start_log(self, device: int, sample_period: int) -> None:
        """Start logging tasks and subtasks, without performance counters."""
        switches = (c_uint32 * _SWITCH_COUNT)()
        switches[_TASK_SWITCH_INDEX] = 1
        switches[_SUBTASK_SWITCH_INDEX] = 1
        parameters = _LogStartParameters(
            channel_type=0,
            sample_period=sample_period,
            real_time=1,
            user_data=ctypes.addressof(switches),
            user_data_size=ctypes.sizeof(switches),
        )
        self._call_function("prof_drv_start", device, TASK_LOG_CHANNEL, byref(parameters))

    def poll_devices(self) -> list[int] | None:
        """Wait up to 1 s, and return the devices with new records. Return None if the poll fails."""
        device_channel_pairs = (c_uint32 * (2 * _MAX_POLL_RESULTS))()
        pair_count = self._library.prof_channel_poll(
            device_channel_pairs, _MAX_POLL_RESULTS, _POLL_TIMEOUT_SECONDS
        )
        return None if pair_count < 0 else device_channel_pairs[: 2 * pair_count : 2]

    def read_log(self, device: int, buffer: memoryview) -> int:
        """Read into `buffer`, and return the byte count. The data may end inside a record."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        read_bytes: int = self._library.prof_channel_read(device, TASK_LOG_CHANNEL, address, len(buffer))
        if not 0 <= read_bytes <= len(buffer):
            raise DriverError("prof_channel_read", read_bytes)
        return read_bytes

    def flush_log(self, device: int) -> None:
        """Request the records that `device` has buffered. An error is the only sign of a closed session."""
        code = self._library.halProfDataFlush(device, TASK_LOG_CHANNEL, byref(c_uint32()))
        if code not in (0, ERROR_NOT_SUPPORTED):
            raise DriverError("halProfDataFlush", code)

    def stop_log(self, device: int) -> None:
        """Stop the log, waiting up to 1 s for another thread to drain it.

        The result is ignored, because the call fails only if the log is already stopped.
        """
        self._library.prof_stop(device, TASK_LOG_CHANNEL)

    def _get_device_info(self, device: int, info_type: int) -> int:
        value = c_int64()
        self._call_function("halGetDeviceInfo", device, _MODULE_SYSTEM, info_type, byref(value))
        return value.value

    def _call_function(self, function_name: str, *arguments: object) -> None:
        if code := getattr(self._library, function_name)(*arguments):
            raise DriverError(function_name, code)


@functools.cache
def load_hal() -> AscendHal:
    return AscendHal()
