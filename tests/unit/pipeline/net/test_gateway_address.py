"""Parsing of gateway addresses."""

import pytest

from tasktap.net.gateway_address import GatewayAddress


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "[::]", "127.0.0.1.example", "localhost.example", "lo"])
def test_is_loopback_is_false_for_wildcards_and_names(host):
    assert not GatewayAddress.parse(f"tcp://{host}:7400").is_loopback
