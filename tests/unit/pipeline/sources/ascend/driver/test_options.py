"""The options of the `ascend` source."""

import pytest

from tasktap import TasktapError
from tasktap.sources.ascend.driver.options import check_disjoint_devices
from tasktap.sources.planner import plan_source


@pytest.mark.parametrize(
    "source", ["ascend:-1", "ascend:0,", "ascend:ids=wide", "ascend:ids=classic,ids=expand", "ascend:²"]
)
def test_plan_source_rejects_invalid_driver_options(source):
    with pytest.raises(TasktapError, match="ascend takes device numbers"):
        plan_source(source)


@pytest.mark.parametrize("sources", [["ascend", "ascend:1"], ["ascend:0,1", "feed", "ascend:1"]])
def test_check_disjoint_devices_rejects_overlapping_sources(sources):
    with pytest.raises(TasktapError, match="the same device"):
        check_disjoint_devices(sources)
