"""Parses the hello, a writer's first message, which identifies its device and job."""

from pathlib import Path

from tasktap.schemas import control, feed
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import Job
from tasktap.schemas.source_plans import ChannelPlan, FeedConnectionPlan, SourcePlan
from tasktap.vendors.common.sysfs import DEFAULT_SYSFS_PATH
from tasktap.vendors.registry import find_vendor_by_tap_source, list_vendors

MAX_FIELD_CHARACTERS = 200
_MAX_NUMBER_DIGITS = 9
_PCI_ADDRESS_CHARACTERS = len("0000:00:00.0")
_NON_LIST_VALUES = ("all", "none", "void")  # NVIDIA_VISIBLE_DEVICES accepts these keywords.


def plan_feed() -> SourcePlan:
    return SourcePlan(channels=[], resource="feed", resource_type="feed", is_feed=True)


def plan_feed_connection(
    handshake_message: bytes, peer_pid: int, sysfs: Path = DEFAULT_SYSFS_PATH
) -> ChannelPlan:
    """`peer_pid` is from SO_PEERCRED. It is 0 if the writer's PID namespace is not visible here."""
    fields = _parse_fields(handshake_message)
    physical_device = _find_device_by_pci_address(fields["pci"], sysfs) if "pci" in fields else None
    device = _parse_number(fields.get("device")) if physical_device is None else physical_device
    if device is None:
        raise TasktapError("a hello needs a device, as a number from 0 to 999999999")
    rank, size = _parse_rank_and_size(fields)
    job = Job(
        pid=peer_pid or _parse_number(fields.get("pid")),
        rank=rank,
        name=_get_job_name(fields),
        size=size,
        rendezvous=_get_rendezvous_address(fields),
        has_local_device_number=physical_device is None and _is_local_device_number(device, fields),
    )
    source = fields.get("source", "feed")
    vendor = find_vendor_by_tap_source(source)
    reader = FeedConnectionPlan(
        is_mangled=fields.get("mangled") == "1", platform=vendor.platform if vendor else None
    )
    return ChannelPlan(
        device=device,
        source=source,
        reader=reader,
        expected_record_count=None,
        is_live=True,
        job=job,
        needs_exclusive_device=vendor is not None and vendor.needs_exclusive_device,
    )


def parse_pause_request(handshake_message: bytes, device: int) -> control.ExpectPause | None:
    """Return the request of a hello that has the `pause` field. Such a hello opens no channel."""
    fields = _parse_fields(handshake_message)
    if "pause" not in fields:
        return None
    seconds = _parse_number(fields["pause"])
    _, max_seconds = control.PAUSE_SECONDS_RANGE
    if seconds is None or seconds > max_seconds:
        raise TasktapError(f"a pause is a whole number of seconds from 0 to {max_seconds}")
    return control.ExpectPause(seconds=seconds, devices=[device], reason=fields.get("reason", ""))


def _parse_fields(handshake_message: bytes) -> dict[str, str]:
    version_field, *other_fields = handshake_message.split(b"\0")
    if version_field != feed.VERSION_FIELD or len(handshake_message) > feed.MAX_HANDSHAKE_BYTES:
        raise TasktapError(
            f"a hello starts with {feed.VERSION_FIELD.decode()}, "
            f"and has at most {feed.MAX_HANDSHAKE_BYTES} bytes"
        )
    pairs = (field.decode(errors="replace").partition("=") for field in other_fields)
    return {key: value[:MAX_FIELD_CHARACTERS] for key, _, value in pairs if value}


def is_standby_handshake(handshake_message: bytes) -> bool:
    return b"standby=1" in handshake_message.split(b"\0")


def _parse_number(text: str | None) -> int | None:
    if text and text.isascii() and text.isdigit() and len(text) <= _MAX_NUMBER_DIGITS:
        return int(text)
    return None


def _parse_rank_and_size(fields: dict[str, str]) -> tuple[int | None, int | None]:
    """Take both from the same launcher: under Slurm, torchrun has more ranks than Slurm has tasks."""
    for rank_variable, size_variable in zip(feed.RANK_VARIABLES, feed.WORLD_SIZE_VARIABLES, strict=True):
        if (rank := _parse_number(fields.get(rank_variable))) is not None:
            size = _parse_number(fields.get(size_variable))
            return rank, size if size and size > rank else None
    return None, None


def _is_local_device_number(device: int, fields: dict[str, str]) -> bool:
    """Return whether `device` is the writer's own ordinal, given that no PCI address resolved it."""
    if "pci" in fields:
        return True
    device_lists = [fields[name] for name in feed.VISIBLE_DEVICES_VARIABLES if name in fields]
    # Slurm's device cgroups give each task of a step its own GPU, and renumber it to 0.
    if fields.get("CUDA_VISIBLE_DEVICES") == "0" and "," in fields.get("SLURM_STEP_GPUS", ""):
        return True
    # A writer that a launcher has restricted to other devices cannot mean the host's `device`.
    return any(
        device_list not in _NON_LIST_VALUES and str(device) not in device_list.replace(" ", "").split(",")
        for device_list in device_lists
    )


def _get_rendezvous_address(fields: dict[str, str]) -> str | None:
    """Return the address that identifies a job across hosts if it has only pod names, or no name."""
    address = fields.get("MASTER_ADDR", "localhost")
    is_named = "TASKTAP_JOB" in fields or ("SLURM_JOB_ID" in fields and "POD_NAME" not in fields)
    if is_named or address in ("localhost", "::1", "0.0.0.0") or address.startswith("127."):
        return None
    return f"{address}:{fields.get('MASTER_PORT', '')}".rstrip(":")


def _get_job_name(fields: dict[str, str]) -> str | None:
    pod_name = fields.get("HOSTNAME") if "KUBERNETES_SERVICE_HOST" in fields else None
    return fields.get("TASKTAP_JOB") or fields.get("POD_NAME") or fields.get("SLURM_JOB_ID") or pod_name


def _find_device_by_pci_address(address: str, sysfs: Path) -> int | None:
    """Return the host's number of the device at PCI `address`. Inside a job, every rank may use ordinal 0."""
    address = address.lower()[-_PCI_ADDRESS_CHARACTERS:]  # Some libraries write an eight-digit domain.
    for vendor in list_vendors():
        for device, device_address in vendor.list_devices(sysfs).items():
            if device_address == address:
                return device
    return None
