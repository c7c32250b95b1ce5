"""The device and job that a hello resolves to."""

import pytest

from tasktap.sources.feed.handshake import plan_feed_connection


@pytest.mark.parametrize(
    ("fields", "is_local"),
    [
        (b"device=0", False),
        (b"device=0\0CUDA_VISIBLE_DEVICES=3", True),
        (b"device=0\0CUDA_VISIBLE_DEVICES=0", False),
        (b"device=0\0CUDA_VISIBLE_DEVICES=0\0RANK=0", False),
        (b"device=0\0CUDA_VISIBLE_DEVICES=0\0SLURM_STEP_GPUS=3", True),
        (b"device=0\0CUDA_VISIBLE_DEVICES=0\0SLURM_STEP_GPUS=0,1", True),
        (b"device=3\0CUDA_VISIBLE_DEVICES=2, 3", False),
        (b"device=0\0NVIDIA_VISIBLE_DEVICES=GPU-5f1c", True),
        (b"device=0\0NVIDIA_VISIBLE_DEVICES=all", False),
        (b"device=1\0ASCEND_RT_VISIBLE_DEVICES=4,5", True),
        (b"device=0\0pci=ffff:ff:1f.7", True),
    ],
)
def test_plan_feed_connection_detects_a_process_local_device_number(fields, is_local):
    assert plan_feed_connection(b"tasktap-feed=1\0" + fields, 1).job.has_local_device_number is is_local


@pytest.mark.parametrize(("pci_address", "expected_device"), [(b"00000000:CA:00.0", 1), (b"0000:99:00.0", 7)])
def test_plan_feed_connection_numbers_a_known_gpu_in_bus_order(tmp_path, pci_address, expected_device):
    for name in ("0000:ca:00.0", "0000:18:00.0", "0001:07:00.0", "bind"):
        (tmp_path / "bus/pci/drivers/nvidia" / name).mkdir(parents=True)
    hello = b"tasktap-feed=1\0device=7\0pci=" + pci_address
    assert plan_feed_connection(hello, 0, sysfs=tmp_path).device == expected_device


@pytest.mark.parametrize(
    ("source", "expected_platform", "is_exclusive"),
    [(b"mspti", "ascend", True), (b"cupti", "gpu", False), (b"custom", None, False)],
)
def test_plan_feed_connection_takes_capabilities_from_the_vendor(source, expected_platform, is_exclusive):
    plan = plan_feed_connection(b"tasktap-feed=1\0device=0\0source=" + source, 1)
    assert (plan.reader.platform, plan.needs_exclusive_device) == (expected_platform, is_exclusive)
