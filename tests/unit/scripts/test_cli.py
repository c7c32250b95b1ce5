"""The list of commands, their help and their defaults."""

import re

import pytest
import typer.main

from tasktap.schemas.control import DEFAULT_PAUSE_SECONDS
from tasktap.schemas.settings import Settings, make_settings
from tasktap.scripts.cli import app

from support.in_process_cli import run_tasktap_in_process
from support.paths import REFERENCE_DOCS_DIRECTORY


def test_keygen_help_names_the_key_options():
    assert {"--key", "--allow", "--server-key"} <= set(
        re.findall("--[a-z-]+", run_tasktap_in_process("keygen", "-h").stdout)
    )


def test_manual_lists_every_command_and_option():
    manual = (REFERENCE_DOCS_DIRECTORY / "commands.md").read_text()
    for name, subcommand in typer.main.get_command(app).commands.items():
        assert f"\n## {name}\n" in manual
        section = manual.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
        options = [option for parameter in subcommand.params for option in parameter.opts if option[0] == "-"]
        assert [option for option in options if f"`{option}" not in section] == []


def test_help_lists_commands_in_a_fixed_order():
    command_list = run_tasktap_in_process("--help").stdout.partition("Commands:")[2]
    assert " ".join(re.findall(r"(?m)^  (\S+)", command_list)) == (
        "demo top report run export dump exec tail status scale pause resume expect-pause doctor keygen "
        "synth bench team endpoint"
    )


def test_run_option_defaults_equal_the_settings_defaults():
    parameters = typer.main.get_command(app).commands["run"].make_context("run", []).params
    defaults = make_settings({"discover_endpoints": True})
    for name, value in parameters.items():
        if name not in ("sources", "config") and value not in (None, (), []):
            assert value == getattr(defaults, name), name


@pytest.mark.parametrize(
    ("command", "expected_default"), [("run", Settings().batch_ms), ("pause", DEFAULT_PAUSE_SECONDS)]
)
def test_help_shows_the_value_of_a_lazy_default(command, expected_default):
    help_text = " ".join(run_tasktap_in_process(command, "--help").stdout.split())
    assert f"[default: {expected_default}]" in help_text
