"""Runs the manual's command lines in a real shell, in a temporary directory."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import typer

import tasktap
from tasktap.scripts.cli import app

from support.cli_processes import find_free_port_pair, strip_log, wait_until
from support.paths import REPOSITORY_ROOT

SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM
_LAST_DEMO_ROW_PATTERN = re.compile(r"^ *7 .*\n", re.MULTILINE)
_DEVICE_ROW_PATTERN = re.compile(r"^ *\d+[ ,].*\n", re.MULTILINE)  # A row starts with a device number.
_CLI = typer.main.get_command(app)


def split_command_lines(text):
    return [line.strip() for line in text.replace("\\\n", "").splitlines() if shlex.split(line, True)]


def resolve_cli_command(words):
    """Return the name and the command that the `words` after `tasktap` select, and the remaining words."""
    name = ""
    command = _CLI
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        name = name or words[0]
        command = command.commands[words[0]]
        words = words[1:]
    return name, command, words


def parse_command_line(line):
    """Return the tasktap command's name and parsed options. The name is empty for another program."""
    words = shlex.split(re.split(r" [|>&]", line)[0], comments=True)
    program_indexes = [index for index, word in enumerate(words) if word in ("tasktap", "scripts/tasktap")]
    name, command, rest = resolve_cli_command(words[program_indexes[-1] + 1 :] if program_indexes else [])
    if not name:
        return name, {}
    values = command.make_context(name, rest).params
    # The keys are the documented option names, such as `wait_for`, and not those of the Python parameters.
    return name, {
        max(parameter.opts, key=len).lstrip("-").replace("-", "_"): values[parameter.name]
        for parameter in command.params
        if parameter.name in values
    }


class ShellCommand:
    """One command line, running in its own process group."""

    def __init__(self, line, working_directory, index, environment):
        self.line = line
        self.name, self.options = parse_command_line(line)
        self._stdout_path = working_directory / f".{index}.stdout"
        self._stderr_path = working_directory / f".{index}.stderr"
        script = f"{'' if ' | ' in line else 'exec '}{re.sub(r' &( +#.*)?$', '', line)}"
        with self._stdout_path.open("w") as stdout, self._stderr_path.open("w") as stderr:
            self.process = subprocess.Popen(
                ["sh", "-c", script],
                cwd=working_directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    @property
    def stdout_text(self):
        return self._stdout_path.read_text()

    @property
    def stderr_text(self):
        return self._stderr_path.read_text()

    @property
    def has_ended(self):
        return self.process.poll() is not None

    def wait_and_check(self, signal_number=None, exit_statuses=(0,), stderr_pattern=""):
        if signal_number and not self.has_ended:
            os.killpg(self.process.pid, signal_number)
        assert self.process.wait() in exit_statuses, (self.line, self.stderr_text)
        assert re.fullmatch(stderr_pattern, strip_log(self.stderr_text)), (self.line, self.stderr_text)

    def kill(self):
        if not self.has_ended:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class DocExampleShell:
    """Runs command lines. Each must exit with 0, and its standard error must match `expected_errors`.

    A supervisor runs until the next one starts or the test ends. `tail`, `top` and `demo` are terminated
    after their first row. Remote addresses become loopback, and system directories become temporary ones.
    """

    def __init__(self, working_directory):
        self.working_directory = working_directory
        self.run_directory = working_directory / "run"
        self.port = find_free_port_pair()
        self.started_commands = []
        self._background_commands = []
        self.expected_errors = ""  # A regular expression.
        self.substitutions = {
            r"tcp://[\w.-]+:(\d+|PORT)": f"tcp://127.0.0.1:{self.port}",
            r"localhost:19464|(?<=--metrics )19464": f"127.0.0.1:{self.port}",
            r"/run/tasktap\b": str(self.run_directory),
            r"/var/lib/tasktap\b": str(working_directory / "recording"),
            r"\bSOURCE\b": "synthetic:rate=2000",
        }
        bin_directory = Path(sys.executable).parent
        self.environment = {
            "PATH": f"{working_directory}/bin:{bin_directory}:{os.environ['PATH']}",
            "HOME": str(working_directory),
        }
        self.environment |= {"TASKTAP_DIR": str(self.run_directory), "TZ": "UTC", "LANG": "C.UTF-8"}
        if bin_directory.parent.name != ".venv":  # The launcher must select the test's own environment.
            self.environment["PYTHON"] = sys.executable
        (working_directory / "bin").mkdir()
        (working_directory / "scripts").symlink_to(REPOSITORY_ROOT / "scripts")

    def apply_substitutions(self, text):
        for pattern, replacement in self.substitutions.items():
            text = re.sub(pattern, replacement, text)
        return text

    def add_stub_program(self, name, script):
        """Put a shell script on PATH, as a stub for a third-party program."""
        (path := self.working_directory / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def run_lines(self, text):
        return [self.run_line(line) for line in split_command_lines(text)]

    def run_line(self, line):
        if parse_command_line(line := self.apply_substitutions(line))[0] == "run":
            self.stop()
        command = self.start(line)
        options = command.options
        if command.name == "run":
            self._wait_for_supervisor(command)
        elif options.get("events") or options.get("follow"):
            pass  # These may print nothing for as long as they run.
        elif command.name in ("tail", "top", "demo") and " | " not in line:
            row_pattern = _LAST_DEMO_ROW_PATTERN if command.name == "demo" else _DEVICE_ROW_PATTERN
            wait_until(lambda: command.has_ended or row_pattern.search(command.stdout_text))
            command.wait_and_check(signal.SIGTERM, (0, SIGTERM_EXIT_STATUS), self.expected_errors)
            assert _DEVICE_ROW_PATTERN.search(command.stdout_text), line
        else:
            command.wait_and_check(stderr_pattern=self.expected_errors)
            if expected_output := re.search("# prints (.*)", line):
                assert command.stdout_text == f"{expected_output[1]}\n"
            if options.get("output", "-") not in ("-", None):
                assert (self.working_directory / options["output"]).stat().st_size
        return command

    def start(self, line):
        self.started_commands.append(
            command := ShellCommand(
                line, self.working_directory, len(self.started_commands), self.environment
            )
        )
        if command.options.get("nats"):
            return command  # A fleet command outlives a single run, so its test terminates it.
        if command.name == "run" or command.options.get("events") or command.options.get("follow"):
            self._background_commands.append(command)
        return command

    def run_python(self, code):
        (self.working_directory / "example.py").write_text(self.apply_substitutions(code))
        return self.run_line("python example.py").stdout_text

    def wait_for_event_subscribers(self):
        """Wait until every `tail --events` command has subscribed."""
        subscribers = [command for command in self._background_commands if command.options.get("events")]
        for subscriber in subscribers:
            wait_until(
                lambda subscriber=subscriber: (
                    subscriber.has_ended or tasktap.status(self.run_directory).subscribers >= len(subscribers)
                )
            )

    def stop(self):
        """Terminate the supervisor. Its subscribers then exit."""
        self.wait_for_event_subscribers()
        for command in self._background_commands:
            command.wait_and_check(None if command.options.get("events") else signal.SIGTERM)
        self._background_commands.clear()

    def _wait_for_supervisor(self, command):
        def has_started():
            status = tasktap.status(self.run_directory)
            if any(process.state != "running" for process in status.processes):
                return False
            return command.options["wait_for"] or status.state != "waiting"

        wait_until(lambda: command.has_ended or has_started(), timeout_seconds=100)
        assert not command.process.returncode, (command.line, command.stderr_text)


@contextlib.contextmanager
def open_doc_shell(working_directory):
    shell = DocExampleShell(working_directory)
    try:
        yield shell
        shell.stop()
    finally:
        for command in shell.started_commands:
            command.kill()
