"""Paths in a config file."""

from tasktap.scripts.config import read_config


def test_read_config_with_unknown_user_after_tilde_keeps_the_name(tmp_path):
    config = tmp_path / "tasktap.toml"
    config.write_text('sources = ["~no-such-user/traces"]')
    assert read_config(config)[0] == [f"{tmp_path}/~no-such-user/traces"]
