"""Lists the observers of a run, and groups them into processes."""

from importlib.metadata import entry_points

from tasktap.process.roles import BUILT_IN_OBSERVERS
from tasktap.schemas.settings import Settings

OBSERVER_ENTRY_POINT_GROUP = "tasktap.observers"


def assign_observers_to_processes(settings: Settings) -> dict[str, list[str]]:
    """Return the observer targets, as MODULE:CLASS, by process name."""
    targets_by_process = {
        process_name: [target]
        for setting_name, (process_name, target) in BUILT_IN_OBSERVERS.items()
        if getattr(settings, setting_name)
    }
    for index, target in enumerate(_list_user_targets(settings)):
        process_index = index if settings.isolate_observers else 0
        targets_by_process.setdefault(f"observer-{process_index}", []).append(target)
    return targets_by_process


def _list_user_targets(settings: Settings) -> list[str]:
    """Return `settings.observers`, followed by the installed plugins that it does not list."""
    targets = list(settings.observers)
    if settings.plugins:
        plugins = sorted(entry_points(group=OBSERVER_ENTRY_POINT_GROUP), key=lambda plugin: plugin.name)
        plugin_targets = [f"{plugin.module}:{plugin.attr}" for plugin in plugins]
        targets += [target for target in plugin_targets if target not in settings.observers]
    return targets
