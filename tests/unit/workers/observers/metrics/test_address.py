"""The address argument of `--metrics`."""

import pytest

import tasktap
from tasktap.schemas.address import split_address
from tasktap.schemas.settings import make_settings


@pytest.mark.parametrize(
    "address",
    ["", ":80", "localhost", "0", "65536", "http://a:80", "::1:80", "a..b:80", "a b:80", "٨٠", "80\n"],
)
def test_make_settings_with_invalid_metrics_address_raises(address):
    with pytest.raises(tasktap.TasktapError, match=r"^--metrics must be PORT or HOST:PORT.*\Z"):
        make_settings({"metrics": address})


def test_split_address_returns_host_and_port():
    addresses = ["80", "0.0.0.0:81", "[::1]:82", "npu-3.example:83"]
    expected = [("127.0.0.1", 80), ("0.0.0.0", 81), ("::1", 82), ("npu-3.example", 83)]
    assert [split_address("", address) for address in addresses] == expected
