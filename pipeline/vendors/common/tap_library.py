"""The name of the tap's library, and its insertion into LD_PRELOAD."""

import re
from collections.abc import Mapping
from pathlib import Path

TAP_LIBRARY_STEM = "libtasktap"


def list_preloaded_libraries(environment: Mapping[str, str]) -> list[str]:
    return re.findall(r"[^: ]+", environment.get("LD_PRELOAD", ""))


def add_tap_to_preload(tap_path: Path, environment: dict[str, str], *, interposed_library: str) -> None:
    """Insert the tap before `interposed_library`, and otherwise last, because a sanitizer must be first."""
    tap_entry = str(tap_path)
    if " " in tap_entry:  # LD_PRELOAD splits at spaces, and LD_LIBRARY_PATH does not.
        tap_entry = tap_path.name
        search_path = environment.get("LD_LIBRARY_PATH")
        environment["LD_LIBRARY_PATH"] = (
            f"{search_path}:{tap_path.parent}" if search_path else str(tap_path.parent)
        )
    entries = [entry for entry in list_preloaded_libraries(environment) if TAP_LIBRARY_STEM not in entry]
    tap_index = next(
        (index for index, entry in enumerate(entries) if interposed_library in entry), len(entries)
    )
    entries.insert(tap_index, tap_entry)
    environment["LD_PRELOAD"] = ":".join(entries)
