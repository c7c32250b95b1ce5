"""Probes of network interfaces and RDMA ports, which read sysfs."""

import errno
import re
from pathlib import Path

from tasktap.schemas.endpoints import CounterReading, EndpointReading
from tasktap.schemas.events import EndpointContext
from tasktap.vendors.common.probe import EndpointProbe, ProbeEventBuffer
from tasktap.vendors.common.sysfs import read_sysfs_attribute

# Drop counters are omitted: they count frames of unknown protocols, so they rise on a healthy network.
_NET_COUNTER_BITS = dict.fromkeys(("statistics/rx_errors", "statistics/tx_errors"), 64)
# The values are widths in bits. These counters saturate at their maximum.
_PORT_COUNTER_BITS = {
    "counters/link_downed": 8,
    "counters/link_error_recovery": 8,
    "counters/symbol_error": 16,
    "counters/port_rcv_errors": 16,
    "counters/port_rcv_remote_physical_errors": 16,
    "counters/port_xmit_discards": 16,
    "counters/port_rcv_constraint_errors": 8,
    "counters/port_xmit_constraint_errors": 8,
    "counters/local_link_integrity_errors": 4,
    "counters/excessive_buffer_overrun_errors": 4,
}
# The mlx5 counters of lost packets and failed work requests. These wrap around.
_DRIVER_COUNTER_NAMES = (
    "local_ack_timeout_err",
    "packet_seq_err",
    "out_of_sequence",
    "implied_nak_seq_err",
    "rnr_nak_retry_err",
    "out_of_buffer",
    "req_cqe_error",
    "resp_cqe_error",
)
_ACTIVE_STATES = ("4", "5")  # ACTIVE and ACTIVE_DEFER.
_MISSING_DEVICE_READING = EndpointReading(is_up=False, detail="there is no such device")
_DENIED_ERRNOS = (errno.EINVAL, errno.EOPNOTSUPP, errno.EACCES, errno.EPERM)
_UNKNOWN_SPEED_MBIT = 2**32 - 1  # Some drivers print -1 as an unsigned number.


class _CounterReader:
    def __init__(self, directory: str, bits_by_file: dict[str, int]) -> None:
        self._directory = directory
        self._bits_by_file = bits_by_file
        self._readable_files: set[str] = set()
        self._denied_files: set[str] = set()

    def read_counters(self) -> dict[str, CounterReading]:
        counters = {}
        for file_name, bits in self._bits_by_file.items():
            if file_name in self._denied_files:
                continue
            try:
                value = int(read_sysfs_attribute(f"{self._directory}/{file_name}"))
            except ValueError:
                continue  # The file may contain "N/A (no PMA)".
            except OSError as error:
                # A restricted PCI function denies every read, and writes to the kernel log each time.
                if error.errno in _DENIED_ERRNOS and file_name not in self._readable_files:
                    self._denied_files.add(file_name)
                continue
            self._readable_files.add(file_name)
            if 0 <= value < 2**64:
                counters[file_name.rpartition("/")[2]] = CounterReading(
                    value=value, is_saturated=value == 2**bits - 1
                )
        return counters


def _read_optional_attribute(path: str) -> str:
    """Return an empty string on error. Several attributes fail with EINVAL while a link is down."""
    try:
        return read_sysfs_attribute(path)
    except OSError:
        return ""


class NetworkInterfaceProbe(EndpointProbe):
    def __init__(self, address: str, sysfs: Path, event_buffer: ProbeEventBuffer) -> None:
        self._directory = f"{sysfs}/class/net/{address}"
        self._counter_reader = _CounterReader(self._directory, _NET_COUNTER_BITS)
        self._cache_key: tuple[str, str] | None = (
            None  # The down count and state of `_reading`, if it is stable.
        )
        self._reading = _MISSING_DEVICE_READING

    def read(self, read_counters: bool) -> EndpointReading:
        down_count = _read_optional_attribute(f"{self._directory}/carrier_down_count")
        try:
            state = read_sysfs_attribute(f"{self._directory}/operstate")
        except FileNotFoundError:
            self._cache_key = None
            return _MISSING_DEVICE_READING
        if read_counters or (down_count, state) != self._cache_key:
            self._refresh_reading(state, down_count)
        return self._reading

    def _refresh_reading(self, state: str, down_count: str) -> None:
        carrier = _read_optional_attribute(f"{self._directory}/carrier")
        speed = _read_optional_attribute(f"{self._directory}/speed")
        is_up = carrier == "1" and state in ("up", "unknown")
        # `operstate` lags the carrier by up to a second, and some drivers never set it.
        is_state_current = state != "unknown" and is_up == (state == "up")
        self._cache_key = (down_count, state) if is_state_current else None
        speed_mbit = 0
        if is_up and speed.isdecimal() and int(speed) < _UNKNOWN_SPEED_MBIT:
            speed_mbit = int(speed)
        if is_up:
            detail = f"{speed_mbit / 1000:g} Gb/s" if speed_mbit else "up"
        elif carrier == "0":
            detail = "no carrier"
        elif carrier:
            detail = state
        else:
            detail = "switched off"
        self._reading = EndpointReading(
            is_up=is_up,
            detail=detail,
            context={
                "operstate": state,
                "carrier": carrier,
                "carrier_down_count": down_count,
                "speed": speed,
            },
            link_down_counter=CounterReading(int(down_count)) if down_count.isdecimal() else None,
            speed_mbit=speed_mbit,
            counters=self._counter_reader.read_counters(),
        )


class RdmaPortProbe(EndpointProbe):
    def __init__(self, address: str, sysfs: Path, event_buffer: ProbeEventBuffer) -> None:
        adapter, port = address.split("/")
        self._directory = f"{sysfs}/class/infiniband/{adapter}/ports/{port}"
        bits_by_file = _PORT_COUNTER_BITS | {f"hw_counters/{name}": 64 for name in _DRIVER_COUNTER_NAMES}
        self._counter_reader = _CounterReader(self._directory, bits_by_file)
        self._reading = _MISSING_DEVICE_READING

    def read(self, read_counters: bool) -> EndpointReading:
        try:
            previous_state = self._reading.context.get("state")
            if read_counters or read_sysfs_attribute(f"{self._directory}/state") != previous_state:
                self._reading = self._read_port_attributes()
        except FileNotFoundError:
            self._reading = _MISSING_DEVICE_READING
        return self._reading

    def _read_port_attributes(self) -> EndpointReading:
        counters = self._counter_reader.read_counters()
        state = read_sysfs_attribute(f"{self._directory}/state")
        state_number, _, state_name = state.partition(": ")
        if not state_number.isdecimal():
            raise ValueError(f"the port state is {state!r}, expected 'NUMBER: NAME'")
        physical_state = _read_optional_attribute(f"{self._directory}/phys_state")
        rate = _read_optional_attribute(f"{self._directory}/rate")
        context: EndpointContext = {"state": state, "phys_state": physical_state, "rate": rate}
        is_up = state_number in _ACTIVE_STATES
        if is_up:
            detail = rate or state_name
        else:
            _, _, physical_state_name = physical_state.partition(": ")
            detail = f"{state_name}, {physical_state_name}".strip(", ")
        gbit_match = re.match(r"\d{1,6}(\.\d+)?", rate)
        return EndpointReading(
            is_up=is_up,
            detail=detail,
            context=context,
            link_down_counter=counters.pop("link_downed", None),
            speed_mbit=round(float(gbit_match[0]) * 1000) if gbit_match else 0,
            counters=counters,
        )
