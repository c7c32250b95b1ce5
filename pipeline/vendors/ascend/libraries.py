"""Loads the Ascend driver's libraries, except where loading them would lock other containers out.

The driver treats a process as an ordinary container unless it is in the host's mount namespace or is
privileged. In such a process, libascend_hal.so opens every /dev/davinciN as it loads, and libdcmi.so
links to it. That makes the mount namespace each device's only owner until its last process exits.
The rule is `uda_cur_is_admin`, in the driver's src/sdk_driver/pbl/uda/uda_access.c.
"""

import ctypes
import os
from pathlib import Path

from tasktap.schemas.errors import TasktapError

DEVICE_DIRECTORY = Path("/dev")
CONTAINER_ADVICE = "in a container, run tasktap as root with --privileged"

# An unprivileged process cannot read another's namespace, so the initial ones are identified by inode.
# The mount namespace has MNT_NS_INIT_INO (linux/nsfs.h) on kernels that define it, and otherwise one of the
# first two dynamic inodes. Every kernel allocates those two during boot and never frees them.
_INITIAL_MOUNT_NAMESPACE_INODES = (0xEFFFFFF8, 0xF0000000, 0xF0000001)
_INITIAL_USER_NAMESPACE_INODE = 0xEFFFFFFD
_REQUIRED_CAPABILITIES = (1 << 38) - 1  # CAP_CHOWN (0) to CAP_AUDIT_READ (37).
_MEMORY_CGROUP = Path("/sys/fs/cgroup/memory")


class DeviceLockoutError(TasktapError):
    """A library was not loaded, because the driver would give this mount namespace every device."""


def load_ascend_library(name: str) -> ctypes.CDLL:
    """Load library `name`. Raises DeviceLockoutError if that is unsafe, and OSError if it fails."""
    if has_device_nodes() and not _is_in_host_mount_namespace() and (reason := _find_missing_privilege()):
        raise DeviceLockoutError(
            f"not loading {name}, which would lock other containers out of the Ascend devices: "
            f"this process is outside the host's mount namespace and {reason}; under systemd, remove "
            f"ProtectSystem=, PrivateTmp= and other settings that create a mount namespace, "
            f"or {CONTAINER_ADVICE}"
        )
    return ctypes.CDLL(name)


def has_device_nodes() -> bool:
    """Return whether the libraries can reach the driver. /dev/davinci_manager precedes the devices."""
    return any(DEVICE_DIRECTORY.glob("davinci*"))


def _is_in_host_mount_namespace() -> bool:
    return Path("/proc/self/ns/mnt").stat().st_ino in _INITIAL_MOUNT_NAMESPACE_INODES


def _find_missing_privilege() -> str | None:
    """Return why the driver does not treat this process as privileged, or None if it does."""
    user_namespace = Path("/proc/self/ns/user")  # Absent from kernels without CONFIG_USER_NS.
    if user_namespace.exists() and user_namespace.stat().st_ino != _INITIAL_USER_NAMESPACE_INODE:
        return "is in a user namespace"
    status = Path("/proc/self/status").read_bytes()
    effective_capabilities = int(status.partition(b"\nCapEff:")[2].split()[0], 16)
    if _REQUIRED_CAPABILITIES & ~effective_capabilities:
        return "lacks capabilities"
    if _MEMORY_CGROUP.exists() and os.statvfs(_MEMORY_CGROUP).f_flag & os.ST_RDONLY:
        return f"has {_MEMORY_CGROUP} read-only"
    return None
