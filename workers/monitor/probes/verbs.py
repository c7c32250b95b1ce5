"""A probe of an RDMA adapter's asynchronous events, which calls libibverbs.

A context without queues receives only port and adapter events. A queue's errors go to its owner.
"""

import ctypes
import errno
import functools
import os
from ctypes import POINTER, c_char_p, c_int, c_void_p
from pathlib import Path

from tasktap.schemas.endpoints import EndpointReading, ProbeEvent
from tasktap.schemas.events import Severity
from tasktap.vendors.common.probe import (
    MAX_EVENTS_PER_POLL,
    EndpointProbe,
    EndpointUnsupportedError,
    ProbeEventBuffer,
)

_ASYNC_FD_OFFSET = 268  # In struct ibv_context, on 64-bit Linux.
_RAW_EVENT_BYTES = 12  # struct ibv_async_event without its padding.
_DEVICE_FATAL = 8
_DEVICE_SPEED_CHANGE = 20
_EVENT_DESCRIPTIONS: dict[int, tuple[str, Severity]] = {
    _DEVICE_FATAL: ("DEVICE_FATAL", "critical"),
    9: ("PORT_ACTIVE", "info"),
    10: ("PORT_ERR", "error"),
    11: ("LID_CHANGE", "info"),
    12: ("PKEY_CHANGE", "info"),
    13: ("SM_CHANGE", "info"),
    17: ("CLIENT_REREGISTER", "info"),
    18: ("GID_CHANGE", "info"),
    _DEVICE_SPEED_CHANGE: ("DEVICE_SPEED_CHANGE", "info"),
}
_ADAPTER_EVENT_TYPES = (_DEVICE_FATAL, _DEVICE_SPEED_CHANGE)
_LISTENING_READING = EndpointReading(detail="listening")


class _AsyncEvent(ctypes.Structure):
    _fields_ = (("port", c_int), ("_rest_of_union", c_int), ("type", c_int), ("_padding", c_int))


@functools.cache
def load_verbs_library() -> ctypes.CDLL:
    try:
        verbs = ctypes.CDLL("libibverbs.so.1", use_errno=True)
    except OSError as error:
        raise EndpointUnsupportedError(f"cannot load libibverbs ({error}); install rdma-core") from None
    verbs.ibv_get_device_list.argtypes = [c_void_p]
    verbs.ibv_get_device_list.restype = POINTER(c_void_p)
    verbs.ibv_get_device_name.argtypes = [c_void_p]
    verbs.ibv_get_device_name.restype = c_char_p
    verbs.ibv_open_device.argtypes = [c_void_p]
    verbs.ibv_open_device.restype = c_void_p
    verbs.ibv_close_device.argtypes = [c_void_p]
    verbs.ibv_get_async_event.argtypes = [c_void_p, POINTER(_AsyncEvent)]
    verbs.ibv_ack_async_event.argtypes = [POINTER(_AsyncEvent)]
    return verbs


class RdmaAdapterProbe(EndpointProbe):
    def __init__(self, address: str, sysfs: Path, event_buffer: ProbeEventBuffer) -> None:
        self._verbs = load_verbs_library()
        self._event_buffer = event_buffer
        self._event = _AsyncEvent()
        self._context = self._open_adapter(address)
        self._has_fatal_error = False
        os.set_blocking(c_int.from_address(self._context + _ASYNC_FD_OFFSET).value, False)

    def read(self, read_counters: bool) -> EndpointReading:
        event = self._event
        for _ in range(MAX_EVENTS_PER_POLL):
            if self._verbs.ibv_get_async_event(self._context, event):
                error_number = ctypes.get_errno()
                if error_number not in (errno.EAGAIN, errno.EINTR):
                    raise OSError(error_number, os.strerror(error_number))
                break
            name, severity = _EVENT_DESCRIPTIONS.get(event.type, (f"EVENT_{event.type}", "warning"))
            if event.type in _EVENT_DESCRIPTIONS and event.type not in _ADAPTER_EVENT_TYPES:
                name = f"{name} on port {event.port}"
            context = {"event_type": event.type, "raw": bytes(event)[:_RAW_EVENT_BYTES].hex()}
            self._event_buffer.add_event(
                ProbeEvent(
                    kind="notice" if severity == "info" else "fault",
                    severity=severity,
                    code=name,
                    detail=name,
                    context=context,
                )
            )
            if event.type == _DEVICE_FATAL:
                self._has_fatal_error = True
            self._verbs.ibv_ack_async_event(event)
        if self._has_fatal_error:  # After the adapter's reset, only a new context receives its events.
            raise OSError(errno.EIO, "the adapter had a fatal error")
        return _LISTENING_READING

    def close(self) -> None:
        self._verbs.ibv_close_device(self._context)

    def _open_adapter(self, name: str) -> int:
        device_count = c_int()
        devices = self._verbs.ibv_get_device_list(ctypes.byref(device_count))
        if not devices:
            raise EndpointUnsupportedError(f"libibverbs lists no adapter: {os.strerror(ctypes.get_errno())}")
        try:
            for device in devices[: device_count.value]:
                if self._verbs.ibv_get_device_name(device) == name.encode():
                    if context := self._verbs.ibv_open_device(device):
                        return int(context)
                    raise EndpointUnsupportedError(
                        f"libibverbs cannot open {name}: {os.strerror(ctypes.get_errno())}"
                    )
        finally:
            self._verbs.ibv_free_device_list(devices)
        raise EndpointUnsupportedError(
            f"libibverbs does not list {name}; a container needs access to /dev/infiniband"
        )
