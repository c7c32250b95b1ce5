"""Plans a `--follow` source, which starts with no channels and discovers them while it runs."""

import os
from pathlib import Path

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.source_plans import SourcePlan
from tasktap.sources.ascend.capture.planner import ASCEND_RESOURCE


def plan_follow_source(source: str) -> SourcePlan:
    """Return the plan for the directory `source`, or raise `TasktapError` if it cannot be listed."""
    try:
        os.scandir(source).close()
    except OSError as error:
        raise TasktapError(f"{source}: {error.strerror}; --follow takes a directory") from None
    hex_path = os.fsencode(Path(source).resolve()).hex()  # A path need not be valid UTF-8.
    return SourcePlan(
        [], resource=ASCEND_RESOURCE, resource_type="Ascend", discovery_spec=f"captures:{hex_path}"
    )
