"""The main module of each child process role, and the built-in observers."""

from tasktap.schemas.process_messages import BRIDGE_PROCESS_NAME, METRICS_PROCESS_NAME, WATCHER_PROCESS_NAME

MODULE_BY_ROLE = {
    "producer": "tasktap.workers.producer",
    "worker": "tasktap.workers.assembler.main",
    "observer": "tasktap.workers.observers.main",
    "monitor": "tasktap.workers.monitor.main",
    "discovery": "tasktap.workers.monitor.discovery",
    "gateway": "tasktap.workers.gateway",
}
# Maps the setting that enables an observer to its process name and class. The class's constructor takes the
# `Settings`.
BUILT_IN_OBSERVERS: dict[str, tuple[str, str]] = {
    "watch": (WATCHER_PROCESS_NAME, "tasktap.workers.observers.watcher.observer:Watcher"),
    "metrics": (METRICS_PROCESS_NAME, "tasktap.workers.observers.metrics.observer:MetricsObserver"),
    "record": ("recorder", "tasktap.workers.observers.recorder.observer:RecorderObserver"),
    "nats": (BRIDGE_PROCESS_NAME, "tasktap.workers.observers.bridge.observer:BridgeObserver"),
}


def is_built_in_observer(target: str) -> bool:
    return any(target == built_in_target for _, built_in_target in BUILT_IN_OBSERVERS.values())
