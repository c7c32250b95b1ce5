"""Probes of an NVIDIA GPU's Xids, ECC errors and NVLinks, which call NVML."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pynvml

from tasktap.schemas.endpoints import CounterReading, EndpointReading, ProbeEvent
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import Severity
from tasktap.vendors.common.probe import (
    MAX_EVENTS_PER_POLL,
    EndpointProbe,
    EndpointUnsupportedError,
    LibraryMissingError,
    ProbeEventBuffer,
)
from tasktap.vendors.nvidia.devices import list_gpu_pci_addresses

NVML_INSTALL_ADVICE = "install NVML; a container needs NVIDIA's runtime and NVIDIA_VISIBLE_DEVICES=all"
# An Xid is a "warning" if the job caused it or the GPU has recovered. An unlisted Xid is an "error".
_XID_DESCRIPTIONS: dict[int, tuple[Severity, str]] = {
    13: ("warning", "graphics engine exception"),
    31: ("warning", "memory page fault"),
    43: ("warning", "the GPU stopped processing a job"),
    45: ("warning", "clean-up after an earlier error"),
    48: ("critical", "double-bit ECC error"),
    63: ("warning", "a memory row is to be remapped"),
    64: ("critical", "a memory row could not be remapped"),
    68: ("warning", "video decoder exception"),
    74: ("critical", "NVLink error"),
    79: ("critical", "the GPU has fallen off the bus"),
    92: ("warning", "many single-bit ECC errors"),
    94: ("error", "contained ECC error"),
    95: ("critical", "uncontained ECC error"),
    109: ("warning", "context switch timeout"),
    119: ("critical", "GSP timeout"),
    120: ("critical", "GSP error"),
    140: ("critical", "unrecovered ECC error"),
    154: ("warning", "the recovery action has changed"),
}
_ECC_COUNTERS: dict[int, tuple[str, Severity]] = {
    pynvml.NVML_FI_DEV_ECC_SBE_VOL_TOTAL: ("ecc_single_bit", "warning"),
    pynvml.NVML_FI_DEV_ECC_DBE_VOL_TOTAL: ("ecc_double_bit", "critical"),
}
# GPUs before Blackwell have the first three fields, and later GPUs have the others.
_LINK_COUNTER_NAMES = {
    pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY: "replays",
    pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY: "recoveries",
    pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC: "crc_errors",
    pynvml.NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS: "receive_errors",
    pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS: "recovery_events",
    pynvml.NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS: "symbol_errors",
}
# The members of nvmlValue_t, indexed by a field's `valueType`.
_UNION_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_XID_CONTEXT_FIELDS = ("eventType", "eventData", "gpuInstanceId", "computeInstanceId")
_UNSUPPORTED_CODES = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)
# In one field's result, these mean that this GPU or driver lacks the field.
_UNSUPPORTED_FIELD_CODES = (
    *_UNSUPPORTED_CODES,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NO_DATA,
    pynvml.NVML_ERROR_VGPU_ECC_NOT_SUPPORTED,
    pynvml.NVML_ERROR_DEPRECATED,
)
# Any call, or any field of a successful call, can return these.
_GPU_FAULT_DETAILS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "the GPU is lost",
    pynvml.NVML_ERROR_RESET_REQUIRED: "the GPU requires a reset",
}
_RECOVERY_ACTION_FIELD = (pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, 0)
_RECOVERY_ACTIONS: dict[int, tuple[Severity, str]] = {
    pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET: ("critical", "a reset"),
    pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT: ("critical", "a reboot of the node"),
    pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_P2P: ("error", "its peer-to-peer traffic to be drained"),
    pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET: ("error", "a reset after its jobs are drained"),
    pynvml.NVML_GPU_RECOVERY_ACTION_RECOVER_IMEX_DOMAIN: ("error", "recovery of its IMEX domain"),
    pynvml.NVML_GPU_RECOVERY_ACTION_BUS_RESET: ("critical", "a reset of its PCIe bus"),
    pynvml.NVML_GPU_RECOVERY_ACTION_SYSTEM_REBOOT: ("critical", "a reboot of the system"),
}
# A sleeping link wakes for traffic. One in ACTIVE_TRAFFIC_DISABLED carries none.
_LINK_UP_STATES = (pynvml.NVML_NVLINK_STATE_ACTIVE, pynvml.NVML_NVLINK_STATE_SLEEP)
_initialize_nvml = functools.cache(pynvml.nvmlInit)


@contextlib.contextmanager
def _translate_nvml_errors() -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise LibraryMissingError(f"cannot load libnvidia-ml.so.1; {NVML_INSTALL_ADVICE}") from None
        error_class = EndpointUnsupportedError if error.value in _UNSUPPORTED_CODES else TasktapError
        raise error_class(f"NVML: {error}") from None


def _get_gpu_handle(gpu_index: int, sysfs: Path) -> Any:
    """Look up by PCI address if possible, because in a container NVML indexes only the visible GPUs."""
    _initialize_nvml()
    addresses = list_gpu_pci_addresses(sysfs)
    if not addresses:
        return pynvml.nvmlDeviceGetHandleByIndex(gpu_index)
    if gpu_index >= len(addresses):
        raise EndpointUnsupportedError(f"this host has no GPU {gpu_index}")
    return pynvml.nvmlDeviceGetHandleByPciBusId(addresses[gpu_index].encode())


def _read_fields(
    handle: Any, keys: list[tuple[int, int]], *, ignore_field_errors: bool = False
) -> dict[tuple[int, int], int]:
    """Return the values of those (field, link) `keys` that the GPU has, in one call.

    NVML reports errors per field. A GPU fault always raises NVMLError, and any other failure does so
    unless `ignore_field_errors` is set.
    """
    values = pynvml.nvmlDeviceGetFieldValues(handle, keys)
    error_codes = {value.nvmlReturn for value in values}.difference(
        [pynvml.NVML_SUCCESS], _UNSUPPORTED_FIELD_CODES
    )
    if fault_codes := error_codes.intersection(_GPU_FAULT_DETAILS):
        raise pynvml.NVMLError(min(fault_codes))
    if error_codes and not ignore_field_errors:
        raise pynvml.NVMLError(min(error_codes))
    return {
        key: int(getattr(value.value, _UNION_MEMBERS[value.valueType]))
        for key, value in zip(keys, values, strict=True)
        if value.nvmlReturn == pynvml.NVML_SUCCESS
    }


class GpuHealthProbe(EndpointProbe):
    """Opens the GPU in `read`, so that a GPU that is already lost gives a fault and not a failed query."""

    def __init__(self, address: str, sysfs: Path, event_buffer: ProbeEventBuffer) -> None:
        self._gpu_index = int(address)
        self._sysfs = sysfs
        self._event_buffer = event_buffer
        self._event_set: Any = None
        self._reading: EndpointReading | None = None

    def read(self, read_counters: bool) -> EndpointReading:
        with _translate_nvml_errors():
            try:
                if self._event_set is None:
                    self._open_gpu()
                if self._read_events() or read_counters or self._reading is None or self._reading.fault:
                    self._reading = self._read_health()
            except pynvml.NVMLError as error:
                if error.value not in _GPU_FAULT_DETAILS:
                    raise
                detail = _GPU_FAULT_DETAILS[error.value]
                self._reading = EndpointReading(
                    detail=detail, context={"nvml": error.value}, fault="critical"
                )
        return self._reading

    def close(self) -> None:
        if self._event_set is not None:
            pynvml.nvmlEventSetFree(self._event_set)

    def _open_gpu(self) -> None:
        self._handle = _get_gpu_handle(self._gpu_index, self._sysfs)
        event_types = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
        event_types &= pynvml.nvmlDeviceGetSupportedEventTypes(self._handle)
        self._healthy_detail = (
            "" if event_types & pynvml.nvmlEventTypeXidCriticalError else "it reports no Xids"
        )
        event_set = pynvml.nvmlEventSetCreate()
        try:
            if event_types:
                pynvml.nvmlDeviceRegisterEvents(self._handle, event_types, event_set)
        except pynvml.NVMLError:
            pynvml.nvmlEventSetFree(event_set)
            raise
        self._event_set = event_set

    def _read_health(self) -> EndpointReading:
        values = _read_fields(
            self._handle, [_RECOVERY_ACTION_FIELD, *((field, 0) for field in _ECC_COUNTERS)]
        )
        action = values.pop(_RECOVERY_ACTION_FIELD, pynvml.NVML_GPU_RECOVERY_ACTION_NONE)
        counters = {}
        for (field, _), value in values.items():
            counter_name, counter_severity = _ECC_COUNTERS[field]
            counters[counter_name] = CounterReading(value=value, severity=counter_severity)
        if action == pynvml.NVML_GPU_RECOVERY_ACTION_NONE:
            return EndpointReading(detail=self._healthy_detail, counters=counters)
        severity, remedy = _RECOVERY_ACTIONS.get(action, ("error", f"recovery action {action}"))
        detail = f"the GPU requires {remedy}"
        return EndpointReading(
            detail=detail, context={"recovery_action": action}, fault=severity, counters=counters
        )

    def _read_events(self) -> int:
        """Buffer the pending Xids, and return the event count. An ECC event only triggers a counter read."""
        for event_count in range(MAX_EVENTS_PER_POLL):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._event_set, 0)
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_TIMEOUT:
                    return event_count
                raise
            if event.eventType == pynvml.nvmlEventTypeXidCriticalError:
                code = f"Xid {event.eventData}"
                severity, description = _XID_DESCRIPTIONS.get(
                    event.eventData, ("error", "see NVIDIA's list of Xids")
                )
                context = {name: getattr(event, name) for name in _XID_CONTEXT_FIELDS}
                detail = f"{code}: {description}"
                self._event_buffer.add_event(
                    ProbeEvent(kind="fault", severity=severity, code=code, detail=detail, context=context)
                )
        return MAX_EVENTS_PER_POLL


class NvLinkProbe(EndpointProbe):
    """Reports a GPU's links as one endpoint, which is down if any previously active link is down."""

    def __init__(self, address: str, sysfs: Path, event_buffer: ProbeEventBuffer) -> None:
        with _translate_nvml_errors():
            self._handle = _get_gpu_handle(int(address), sysfs)
            link_count_fields = _read_fields(self._handle, [(pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT, 0)])
            self._links = range(min(sum(link_count_fields.values()), pynvml.NVML_NVLINK_MAX_LINKS))
            if not self._links:
                raise EndpointUnsupportedError("this GPU has no NVLink")
        self._state_keys = [(pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link) for link in self._links]
        self._counter_keys = [(field, link) for link in self._links for field in _LINK_COUNTER_NAMES]
        self._reading: EndpointReading | None = None

    def read(self, read_counters: bool) -> EndpointReading:
        with _translate_nvml_errors():
            states = _read_fields(self._handle, self._state_keys, ignore_field_errors=True)
            active_links = tuple(
                link for field, link in self._state_keys if self._is_link_up(link, states.get((field, link)))
            )
            if read_counters or not self._reading or active_links != self._reading.active_links:
                # A counter that cannot be read must not hide the links' states.
                values = _read_fields(self._handle, self._counter_keys, ignore_field_errors=True)
                self._reading = EndpointReading(
                    is_up=bool(active_links),
                    detail=f"{len(active_links)} of {len(self._links)} links",
                    context={"active": ",".join(map(str, active_links))},
                    active_links=active_links,
                    counters={
                        f"link{link}_{_LINK_COUNTER_NAMES[field]}": CounterReading(value)
                        for (field, link), value in values.items()
                    },
                )
        return self._reading

    def _is_link_up(self, link: int, state: int | None) -> bool:
        """`state` is None if the driver did not return the link's state field."""
        if state is not None:
            return state in _LINK_UP_STATES
        try:
            return bool(pynvml.nvmlDeviceGetNvLinkState(self._handle, link))
        except pynvml.NVMLError_NotSupported:
            return False
