"""Validation of the gateway settings before a run starts."""

import pytest

import tasktap
from tasktap.schemas.settings import make_settings
from tasktap.supervisor.runner import SupervisorRunner

from support.gateway_keys import write_test_keys

SHORT_SOURCE = "synthetic:devices=2,tasks=3000,subtasks=2,subtask_every=7"


@pytest.fixture
def key_directory(tmp_path):
    return write_test_keys(tmp_path / "keys")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"listen": "tcp://192.0.2.1:7400"}, "needs both --key and --allow"),
        ({"listen": "tcp://192.0.2.1:7400", "key": "gateway.key_secret"}, "needs both --key and --allow"),
        (
            {"listen": "tcp://127.0.0.1:7400", "key": "gateway.key", "allow": "allowed"},
            "contains no secret key",
        ),
        (
            {"listen": "tcp://127.0.0.1:7400", "key": "gateway.key_secret", "allow": "none"},
            "needs a directory that contains",
        ),
        ({"listen": "127.0.0.1:7400"}, "not of the form tcp://HOST:PORT"),
    ],
)
def test_runner_with_invalid_gateway_settings_raises_one_line_error(
    monkeypatch, key_directory, options, cause
):
    monkeypatch.chdir(key_directory)
    with pytest.raises(tasktap.TasktapError, match=cause) as raised:
        SupervisorRunner([SHORT_SOURCE], make_settings(options))  # This validates, and opens no socket.
    assert "\n" not in str(raised.value)
