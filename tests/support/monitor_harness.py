"""Runs a supervisor on a `FakeHost`, and collects its endpoint events."""

import contextlib
import threading

import tasktap

from support.cli_processes import start_supervisor, strip_log, wait_until


class MonitoredRun:
    """A background thread fills `events` and `snapshot`."""

    def __init__(self, directory):
        self.directory = directory
        self.events = []
        self.snapshot = None

    def collect_events(self, subscription):
        with contextlib.suppress(tasktap.RunLost), subscription:
            for event in subscription:
                if isinstance(event, tasktap.Snapshot):
                    self.snapshot = event
                elif isinstance(event, tasktap.EndpointEvent):
                    self.events.append(event)

    def get_events(self, endpoint, *kinds):
        events = [event for event in list(self.events) if event.endpoint == endpoint]
        return [event for event in events if not kinds or event.kind in kinds]

    def wait_for_event(self, endpoint, kind, code=None):
        def list_matches():
            return [event for event in self.get_events(endpoint, kind) if code in (None, event.code)]

        return wait_until(list_matches)[0]

    def get_statuses(self):
        return {status.name: status for status in tasktap.status(self.directory).endpoints}

    def wait_for_status(self, endpoint, **expected_fields):
        def get_matching_status():
            status = self.get_statuses().get(endpoint)
            if status and all(getattr(status, name) == value for name, value in expected_fields.items()):
                return status
            return None

        return wait_until(get_matching_status)

    def wait_for_state(self, endpoint, state):
        return self.wait_for_status(endpoint, state=state)

    def wait_for_started_endpoints(self, count):
        wait_until(
            lambda: sum(status.state != "starting" for status in self.get_statuses().values()) == count
        )

    def get_monitor_names(self):
        processes = tasktap.status(self.directory).processes
        return {process.name for process in processes if process.role == "monitor"}


@contextlib.contextmanager
def observe_run(directory, process):
    """Yield a `MonitoredRun`. Afterwards, stop `process` and check that it exits cleanly."""
    run = MonitoredRun(directory)
    events = tasktap.subscribe(directory, recent_seconds=600, snapshot_seconds=0.2, timeout=60).__enter__()
    thread = threading.Thread(target=run.collect_events, args=(events,), daemon=True)
    thread.start()
    yield run
    process.terminate()
    thread.join()
    assert (process.wait(), strip_log(process.stderr.read())) == (0, "")


@contextlib.contextmanager
def start_monitored_run(host, directory, config="", *options):
    config_path = host.state_directory / "run.toml"
    config_path.write_text(f'sysfs = "../sys"\nendpoint_poll_ms = 20\n{config}')
    with (
        start_supervisor(directory, "--config", config_path, *options, env=host.env) as process,
        observe_run(directory, process) as run,
    ):
        yield run
