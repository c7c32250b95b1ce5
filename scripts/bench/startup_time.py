"""The `start` benchmark: the wall time of short commands, from interpreter start to exit."""

import msgspec

from tasktap.client.subscription import subscribe
from tasktap.scripts.bench import processes


class StartupTimeResult(msgspec.Struct, frozen=True, kw_only=True):
    """The field names are the keys of `bench --json`."""

    status_seconds: float
    help_seconds: float
    import_seconds: float

    def __str__(self) -> str:
        return (
            f"status {self.status_seconds:.2f} s, --help {self.help_seconds:.2f} s, "
            f"import tasktap {self.import_seconds:.2f} s"
        )


def measure_startup_times(device_count: int, pass_count: int) -> StartupTimeResult:
    def measure_best_seconds(*command: str) -> float:
        return min(processes.measure_command_seconds(*command) for _ in range(pass_count))

    with (
        processes.start_supervisor(f"synthetic:devices={device_count},rate=1") as directory,
        subscribe(directory, timeout=processes.STARTUP_TIMEOUT_SECONDS) as subscription,
    ):
        next(subscription)  # After the first event, the run's own startup no longer competes for the CPU.
        return StartupTimeResult(
            status_seconds=measure_best_seconds(*processes.TASKTAP_COMMAND, "status", f"--dir={directory}"),
            help_seconds=measure_best_seconds(*processes.TASKTAP_COMMAND, "--help"),
            import_seconds=measure_best_seconds(*processes.PYTHON_COMMAND, "-c", "import tasktap"),
        )
