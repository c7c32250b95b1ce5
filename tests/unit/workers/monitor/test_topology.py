"""The assignment of adapters to accelerators."""

from fakes.health import FakeHost

from tasktap.workers.monitor import topology


def test_assign_adapters_to_devices_picks_the_nearest_device(tmp_path):
    host = FakeHost(tmp_path, 2, [])
    device_locations = {
        index: topology.get_pci_location(host.sysfs / f"bus/pci/devices/0000:{index + 1}3:00.0")
        for index in (0, 1)
    }
    for index in (2, 3):
        device_locations[index] = topology.get_pci_location(
            host.add_pci_function(f"pci0000:80/0000:8{index}:00.0", numa_node=1)
        )
    for name in ("c1", "c2"):  # They share only a NUMA node with two equally near devices.
        host.add_interface(name, host.add_pci_function(f"pci0000:c0/0000:{name}:00.0", numa_node=1))
    virtual_function = host.add_pci_function("pci0000:c0/0000:c1:00.1", numa_node=1)
    host.add_interface("c1v0", virtual_function)
    (virtual_function / "physfn").symlink_to("../0000:c1:00.0")
    host.add_interface("lo")
    adapters = topology.find_network_adapters(host.sysfs)
    assert {
        endpoint.name: endpoint.device
        for endpoint in topology.assign_adapters_to_devices(adapters, device_locations)
    } == {
        "rdma:mlx5_0/1": 0,
        "verbs:mlx5_0": 0,
        "net:eth0": 0,
        "rdma:mlx5_1/1": 1,
        "verbs:mlx5_1": 1,
        "net:eth1": 1,
        "net:c1": 2,
        "net:c2": 3,
    }
    assert list(topology.assign_adapters_to_devices(adapters, {})) == []
