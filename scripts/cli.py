"""The Typer application. Commands are registered in the order in which `--help` lists them."""

from typing import Annotated
lazy from importlib.metadata import version

import typer
from typer import Option

from tasktap.scripts.commands import (
    bench,
    demo,
    doctor,
    dump,
    endpoint,
    exec_job,
    expect_pause,
    export,
    keygen,
    pause,
    report,
    resume,
    run,
    scale,
    status,
    synth,
    tail,
    team,
    top,
)

app = typer.Typer(
    help="Shows what every accelerator on a host is running, task by task, and lets any program subscribe.",
    no_args_is_help=True,
    add_completion=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.run_demo)
app.command("top")(top.show_top)
app.command("report")(report.show_report)
app.command("run")(run.run_supervisor)
app.command("export")(export.export_tasks)
app.command("dump")(dump.dump_history)
app.command("exec", context_settings={"allow_interspersed_args": False})(exec_job.trace_job)
app.command("tail")(tail.tail_events)
app.command("status")(status.show_status)
# A negative count must reach the range check, and not be parsed as an option.
app.command("scale", context_settings={"ignore_unknown_options": True})(scale.scale_workers)
app.command("pause")(pause.pause_devices)
app.command("resume")(resume.resume_devices)
app.command("expect-pause")(expect_pause.declare_pause)
app.command("doctor")(doctor.check_host)
app.command("keygen")(keygen.generate_keys)
app.command("synth")(synth.write_capture)
app.command("bench")(bench.benchmark_host)
app.add_typer(team.app, name="team")
app.add_typer(endpoint.app, name="endpoint")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tasktap {version('tasktap')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass
