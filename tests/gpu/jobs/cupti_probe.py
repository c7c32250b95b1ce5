"""Drives CUPTI's activity API directly, with the callbacks of cupti_probe.c."""

import ctypes
import os
import time

KERNEL_KIND = 10
GRAPH_KIND = 51
RECORD_CAPACITY = 4096


class Record(ctypes.Structure):
    _fields_ = (
        ("start_ns", ctypes.c_uint64),
        ("end_ns", ctypes.c_uint64),
        ("name", ctypes.c_char_p),
        ("original", ctypes.c_void_p),
    )


class CuptiProbe:
    """Create it after importing torch, whose CUPTI it uses unless CUPTI_LIBRARY names another."""

    def __init__(self, library_path, *, records_per_buffer=0, stores_records=True):
        self.cupti = ctypes.CDLL(os.environ.get("CUPTI_LIBRARY") or "libcupti.so.13")
        self.library = ctypes.CDLL(library_path)
        self.library.get_current_end_ns.restype = ctypes.c_uint64
        address = ctypes.cast(self.cupti.cuptiActivityGetNextRecord, ctypes.c_void_p).value
        self.get_variable("get_next_record").value = address
        self.get_variable("records_per_buffer").value = records_per_buffer
        self.get_variable("stores_records").value = stores_records
        self._taken_count = 0

    def get_variable(self, name):
        return ctypes.c_size_t.in_dll(self.library, name)

    def call_cupti(self, function_name, *arguments):
        """Return the call's duration in milliseconds."""
        start_time = time.perf_counter()
        if result := self.cupti[f"cuptiActivity{function_name}"](*arguments):
            raise RuntimeError(f"cuptiActivity{function_name} failed with CUPTI error {result}")
        return (time.perf_counter() - start_time) * 1e3

    def start_tracing(self):
        self.call_cupti("RegisterCallbacks", self.library.request_buffer, self.library.complete_buffer)
        self.call_cupti("Enable", KERNEL_KIND)

    def flush_records(self, *, is_forced):
        """Return the flush's duration and the kernel records that have arrived since the last one."""
        duration_ms = self.call_cupti("FlushAll", int(is_forced))
        first_index = self._taken_count
        self._taken_count = self.get_variable("record_count").value
        records = (Record * RECORD_CAPACITY).in_dll(self.library, "records")[first_index : self._taken_count]
        return duration_ms, records
