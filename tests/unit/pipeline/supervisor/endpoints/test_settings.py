"""Validation of the endpoint settings."""

import pytest

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.settings import make_settings
from tasktap.supervisor.runner import SupervisorRunner


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"endpoints": [{"name": "eth0", "device": 0}]}, "'eth0' is not an endpoint"),
        ({"endpoints": [{"name": "rdma:../1", "device": 0}]}, "is not an endpoint"),
        ({"endpoints": [{"name": "net:eth0", "gpu": 0}]}, "gpu"),
        ({"endpoint_poll_ms": 0}, "--endpoint-poll-ms"),
    ],
)
def test_invalid_endpoint_setting_is_named_in_error(values, cause):
    with pytest.raises(TasktapError, match=cause):
        SupervisorRunner(["feed"], make_settings(values))
