"""A fake host with accelerators and adapters: a sysfs tree, and the control files of health_libraries.c."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.captures import require_dependency

LIBRARY_FILE_NAMES = {"verbs": "libibverbs.so.1", "nvml": "libnvidia-ml.so.1", "dcmi": "libdcmi.so"}


@functools.cache
def _build_fake_library():
    require_dependency(shutil.which("cc"), "a C compiler")
    directory = tempfile.TemporaryDirectory(prefix="fake-health-")
    options = [
        "-shared",
        "-fPIC",
        "-pthread",
        "-Wall",
        "-Werror",
        Path(__file__).with_name("health_libraries.c"),
    ]
    subprocess.run(["cc", *options, "-ldl", "-o", f"{directory.name}/fake.so"], check=True)
    return directory


def write_file_atomically(path, text):
    """Replace the file by renaming, so that a reader never sees partial content, as in sysfs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(".temporary")
    temporary_path.write_text(str(text))
    temporary_path.replace(path)


class FakeHost:
    """Each accelerator shares a PCI switch with an adapter, which has a port and an interface."""

    def __init__(self, directory, device_count, libraries):
        self.sysfs = Path(directory) / "sys"
        self.state_directory = Path(directory) / "health"
        self.set_value("devices", 0, device_count)
        for library in libraries:
            shutil.copy(
                f"{_build_fake_library().name}/fake.so", self.state_directory / LIBRARY_FILE_NAMES[library]
            )
        self.env = os.environ | {
            "FAKE_HEALTH": str(self.state_directory),
            "LD_LIBRARY_PATH": str(self.state_directory),
        }
        for index in range(device_count):
            switch = f"pci0000:00/0000:00:{index + 1:02x}.0/0000:{index + 1:x}1:00.0"
            accelerator = self.add_pci_function(f"{switch}/0000:{index + 1:x}3:00.0")
            if "nvml" in libraries:
                self.add_symlink(f"bus/pci/drivers/nvidia/{accelerator.name}", accelerator)
            if "dcmi" in libraries:
                write_file_atomically(self.sysfs / f"class/devdrv-class/davinci{index}/dev", f"236:{index}")
            adapter = self.add_pci_function(f"{switch}/0000:{index + 1:x}4:00.0")
            self.add_symlink(f"class/infiniband/mlx5_{index}/device", adapter)
            counters = ("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors")
            self.write_port_files(
                index, **{f"counters/{name}": 0 for name in counters}, **{"hw_counters/out_of_buffer": 0}
            )
            self.write_port_files(
                index, state="4: ACTIVE", phys_state="5: LinkUp", rate="400 Gb/sec (4X NDR)"
            )
            self.add_interface(f"eth{index}", adapter)

    def add_pci_function(self, path, numa_node=0):
        directory = self.sysfs / "devices" / path
        write_file_atomically(directory / "numa_node", numa_node)
        self.add_symlink(f"bus/pci/devices/{directory.name}", directory)
        return directory

    def add_symlink(self, path, target):
        (self.sysfs / path).parent.mkdir(parents=True, exist_ok=True)
        (self.sysfs / path).symlink_to(target)

    def add_interface(self, name, pci_function=None):
        files = {"operstate": "up", "carrier": 1, "carrier_down_count": 1, "speed": 100000}
        for file_name, text in (files | {"statistics/rx_errors": 0, "statistics/tx_errors": 0}).items():
            write_file_atomically(self.sysfs / "class/net" / name / file_name, f"{text}\n")
        if pci_function:
            self.add_symlink(f"class/net/{name}/device", pci_function)

    def write_port_files(self, index, **files):
        for file_name, text in files.items():
            write_file_atomically(
                self.sysfs / f"class/infiniband/mlx5_{index}/ports/1" / file_name, f"{text}\n"
            )

    def set_value(self, name, device, text):
        write_file_atomically(self.state_directory / f"{name}.{device}", text)

    def emit_events(self, queue, device, *lines):
        with (self.state_directory / f"{queue}.{device}").open("a") as queue_file:
            queue_file.write("".join(f"{line}\n" for line in lines))

    def was_loaded(self, library):
        path = self.state_directory / "loads.0"
        return path.exists() and LIBRARY_FILE_NAMES[library] in path.read_text()

    def count_calls(self, device, name):
        """Return the number of calls of the function `name` since the first use of this method."""
        path = self.state_directory / f"calls.{device}"
        path.touch()
        return path.read_text().split().count(name)
