"""Identifies the accelerators of a run in `ScaleUpFailed` events."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from tasktap.schemas.source_plans import SourcePlan


class AcceleratorResource(NamedTuple):
    """Each field is a comma-separated list if the sources differ."""

    name: str  # The Kubernetes resource name.
    model: str

    @classmethod
    def from_sources(cls, sources: Sequence[SourcePlan]) -> Self:
        return cls(
            name=",".join(sorted({source.resource for source in sources})),
            model=",".join(sorted({source.resource_type for source in sources})),
        )
