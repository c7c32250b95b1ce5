"""Probes of an Ascend device's health, fault events and network health, which call DCMI."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable
from ctypes import byref, c_int, c_uint
from pathlib import Path

from tasktap.schemas.endpoints import EndpointReading, ProbeEvent
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import EndpointContext, Severity
from tasktap.vendors.ascend.libraries import CONTAINER_ADVICE, load_ascend_library
from tasktap.vendors.common.probe import (
    EndpointProbe,
    EndpointUnsupportedError,
    LibraryMissingError,
    ProbeEventBuffer,
)

_MAX_CARDS = 64
_MAX_ERROR_CODES = 128
_MAX_CODES_IN_DETAIL = 8
_UNSUPPORTED_RETURN_CODES = (-8002, -8013, -8255)  # Not permitted; not in a container; not supported.
_ALARM_BY_HEALTH: dict[int, tuple[Severity, str]] = {
    1: ("warning", "minor alarm"),
    2: ("error", "major alarm"),
    3: ("critical", "critical alarm"),
    0xFFFFFFFF: ("critical", "the device is absent or has not started"),
}
_FAULT_SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error", "critical")
_NETWORK_DOWN_DETAILS = {
    1: "socket failure",
    2: "receive timeout",
    3: "unreachable",
    4: "time exceeded",
    5: "send failure",
    7: "its probe has failed",
    8: "its address is being set",
}
# The vendor's npu-exporter treats these results as healthy, and every other as unhealthy.
_NETWORK_UP_DETAILS = {0: "reachable", 6: "its probe is starting"}
# In struct dcmi_event: the fault's id, severity, assertion, name and further information.
_FAULT_EVENT_STRUCT = struct.Struct("<8xI6xBB20x256s32s32x")
_ASSERTION_RECOVERED = 0
_PCIE_INFO_STRUCT = struct.Struct("<16x4I32x")
_FaultCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Ascend 950 has the dcmiv2_ functions, which take a device id instead of a card and a chip.
# They have the same names as the dcmi_ functions, except for these.
_V2_FUNCTION_NAMES = {
    "get_device_errorcode_v2": "get_device_error_code_list",
    "get_device_pcie_info_v2": "get_device_pcie_info",
}


class _DcmiEventFilter(ctypes.Structure):
    """DCMI takes this struct by value. A zeroed filter accepts every event."""

    _fields_ = (("words", ctypes.c_uint64 * 6),)


class DcmiLibrary:
    def __init__(self) -> None:
        try:
            self._library = load_ascend_library("libdcmi.so")
        except OSError as error:
            raise LibraryMissingError(
                f"cannot load DCMI ({error}); add /usr/local/dcmi to LD_LIBRARY_PATH, and {CONTAINER_ADVICE}"
            ) from None
        self._initialize_library()
        self._event_buffers: dict[int, ProbeEventBuffer] = {}
        self._callbacks: dict[int, Callable[[int], None]] = {}

    def _initialize_library(self) -> None:
        """Select the API version. Each version's init returns "not supported" on the other's chips."""
        errors: list[TasktapError] = []
        for is_v2 in (True, False):
            self._is_v2 = is_v2
            try:
                self._call_function("init")
            except TasktapError as error:
                errors.append(error)
            else:
                return
        failures = [error for error in errors if not isinstance(error, EndpointUnsupportedError)]
        raise (failures or errors)[-1]

    def list_devices(self) -> tuple[dict[int, tuple[int, ...]], TasktapError | None]:
        """Return each device's call arguments by logical id, and the error of a card that was skipped."""
        ids = (c_int * _MAX_CARDS)()
        count = c_int()
        logical_id = c_int()
        if self._is_v2:
            self._call_function("get_device_list", ids, byref(count), _MAX_CARDS)
            return {device: (device,) for device in ids[: count.value]}, None
        self._call_function("get_card_list", byref(count), ids, _MAX_CARDS)
        arguments_by_device: dict[int, tuple[int, ...]] = {}
        card_error = None
        for card in ids[: count.value]:
            try:
                self._call_function(
                    "get_device_id_in_card", card, byref(count), byref(c_int()), byref(c_int())
                )
                for chip in range(min(count.value, _MAX_CARDS)):
                    self._call_function("get_device_logic_id", byref(logical_id), card, chip)
                    arguments_by_device[logical_id.value] = (card, chip)
            except EndpointUnsupportedError:
                continue
            except TasktapError as error:  # A failing card must not hide the others.
                card_error = error
        return arguments_by_device, card_error

    def find_device_arguments(self, device: int) -> tuple[int, ...]:
        devices, card_error = self.list_devices()
        if device not in devices:
            raise card_error or EndpointUnsupportedError(f"DCMI does not list device {device}")
        return devices[device]

    def get_pci_address(self, device_arguments: tuple[int, ...]) -> str:
        pcie_info = ctypes.create_string_buffer(_PCIE_INFO_STRUCT.size)
        self._call_function("get_device_pcie_info_v2", *device_arguments, pcie_info)
        domain, bus, slot, function = _PCIE_INFO_STRUCT.unpack(pcie_info)
        return f"{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"

    def query_unsigned_value(self, function_name: str, device_arguments: tuple[int, ...]) -> int:
        value = c_uint()
        self._call_function(function_name, *device_arguments, byref(value))
        return value.value

    def get_error_codes(self, device_arguments: tuple[int, ...]) -> list[int]:
        codes = (c_uint * _MAX_ERROR_CODES)()
        count = c_int()
        self._call_function(
            "get_device_errorcode_v2", *device_arguments, byref(count), codes, _MAX_ERROR_CODES
        )
        return sorted(codes[: max(count.value, 0)])

    def subscribe_fault_events(
        self, device: int, device_arguments: tuple[int, ...], event_buffer: ProbeEventBuffer
    ) -> None:
        """DCMI cannot unsubscribe, so a second call for `device` only replaces its `event_buffer`."""
        self._event_buffers[device] = event_buffer
        if device not in self._callbacks:
            callback = _FaultCallback(
                lambda address: self._event_buffers[device].add_event(_decode_fault_event(address))
            )
            self._call_function("subscribe_fault_event", *device_arguments, _DcmiEventFilter(), callback)
            self._callbacks[device] = callback

    def _call_function(self, name: str, *arguments: object) -> None:
        name = f"dcmiv2_{_V2_FUNCTION_NAMES.get(name, name)}" if self._is_v2 else f"dcmi_{name}"
        if not hasattr(self._library, name):
            raise EndpointUnsupportedError(f"this DCMI has no {name}")
        if return_code := getattr(self._library, name)(*arguments):
            error_class = (
                EndpointUnsupportedError if return_code in _UNSUPPORTED_RETURN_CODES else TasktapError
            )
            raise error_class(f"{name} returned {return_code}")


load_dcmi_library = functools.cache(DcmiLibrary)


def _decode_fault_event(address: int) -> ProbeEvent:
    event_bytes = ctypes.string_at(address, _FAULT_EVENT_STRUCT.size)
    fault_id, severity_index, assertion, *texts = _FAULT_EVENT_STRUCT.unpack(event_bytes)
    name, additional_info = (text.partition(b"\0")[0].decode(errors="ignore") for text in texts)
    code = f"0x{fault_id:08X}"
    context: EndpointContext = {"raw": event_bytes.hex()}
    detail = " ".join(filter(None, (code, name, additional_info)))
    if assertion == _ASSERTION_RECOVERED:
        return ProbeEvent(kind="fault_cleared", severity="info", code=code, detail=detail, context=context)
    severity = _FAULT_SEVERITIES[min(severity_index, len(_FAULT_SEVERITIES) - 1)]
    return ProbeEvent(kind="fault", severity=severity, code=code, detail=detail, context=context)


class NpuHealthProbe(EndpointProbe):
    def __init__(self, address: str, sysfs: Path, event_buffer: ProbeEventBuffer) -> None:
        self._dcmi = load_dcmi_library()
        self._device = int(address)
        self._event_buffer = event_buffer
        self._device_arguments = self._dcmi.find_device_arguments(self._device)
        self._subscription_error: str | None = (
            None  # None before the first attempt, and empty after a success.
        )

    def read(self, read_counters: bool) -> EndpointReading:
        if self._subscription_error is None or (self._subscription_error and read_counters):
            try:
                self._dcmi.subscribe_fault_events(self._device, self._device_arguments, self._event_buffer)
                self._subscription_error = ""
            except TasktapError as error:  # The health query below works without the subscription.
                self._subscription_error = f"no fault events: {error}"
        health = self._dcmi.query_unsigned_value("get_device_health", self._device_arguments)
        if not health:
            return EndpointReading(detail=self._subscription_error, context={"health": 0})
        severity, detail = _ALARM_BY_HEALTH.get(health, ("error", f"health {health}"))
        context: EndpointContext = {"health": health}
        with contextlib.suppress(TasktapError):
            codes = [f"0x{code:08X}" for code in self._dcmi.get_error_codes(self._device_arguments)]
            context["error_codes"] = " ".join(codes)
            detail = " ".join([detail, *codes[:_MAX_CODES_IN_DETAIL]])
        return EndpointReading(detail=detail, context=context, fault=severity)


class NpuNetworkProbe(EndpointProbe):
    def __init__(self, address: str, sysfs: Path, event_buffer: ProbeEventBuffer) -> None:
        self._dcmi = load_dcmi_library()
        self._device_arguments = self._dcmi.find_device_arguments(int(address))

    def read(self, read_counters: bool) -> EndpointReading:
        result = self._dcmi.query_unsigned_value("get_device_network_health", self._device_arguments)
        if result in _NETWORK_UP_DETAILS:
            return EndpointReading(is_up=True, detail=_NETWORK_UP_DETAILS[result], context={"result": result})
        detail = _NETWORK_DOWN_DETAILS.get(result, f"its probe returned {result}")
        return EndpointReading(is_up=False, detail=detail, context={"result": result})
