"""Device identities and labels."""

import pytest

from tasktap.schemas.devices import identify_device, label_devices
from tasktap.schemas.events import Job


def make_local_job(**fields):
    return Job(has_local_device_number=True, **fields)


def test_identify_device_with_physical_number_ignores_process():
    assert identify_device(3, Job(pid=10, rank=0, name="a")) == identify_device(
        3, Job(pid=11, rank=1, name="b")
    )


def test_identify_device_with_local_number_and_rank_ignores_pid():
    assert identify_device(0, make_local_job(pid=10, rank=8)) == identify_device(
        0, make_local_job(pid=11, rank=8)
    )


@pytest.mark.parametrize(
    ("job", "fleet_host", "expected_label"),
    [
        (Job(pid=10, rank=8), "", "0"),
        (Job(), "node-a", "0 (node-a)"),
        (Job(host="node-b"), "node-a", "0 (node-b)"),
        (make_local_job(pid=10, rank=0), "", "0 (rank 0)"),
        (make_local_job(pid=10), "", "0 (pid 10)"),
        (make_local_job(rank=8, host="node-b", name="llama"), "", "0 (node-b, llama, rank 8)"),
    ],
)
def test_label_names_every_part_of_the_identity(job, fleet_host, expected_label):
    assert identify_device(0, job, fleet_host).label == expected_label


def test_sort_key_orders_by_host_then_number_then_rank():
    expected = [
        identify_device(0, Job()),
        identify_device(0, make_local_job(rank=2)),
        identify_device(0, make_local_job(rank=10)),
        identify_device(1, Job()),
        identify_device(0, Job(host="node-a")),
    ]
    shuffled = [expected[index] for index in (4, 2, 3, 0, 1)]
    assert sorted(shuffled, key=lambda device: device.sort_key) == expected


@pytest.mark.parametrize(
    ("numbers", "hosts", "expected_labels"),
    [
        ((0, 1), "aa", ["0", "1"]),
        ((0, 0), "aa", ["0 (rank 0)", "0 (rank 1)"]),
        ((0, 1), "ab", ["0 (a, rank 0)", "1 (b, rank 1)"]),
    ],
)
def test_label_devices_omits_shared_fields(numbers, hosts, expected_labels):
    devices = [
        identify_device(number, make_local_job(rank=rank, host=host, name="llama"))
        for rank, (number, host) in enumerate(zip(numbers, hosts, strict=True))
    ]
    assert list(label_devices(devices).values()) == expected_labels
