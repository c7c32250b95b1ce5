"""Runs the diagnosis of `tasktap report` on a capture, without starting a process."""

import msgspec

from tasktap import TaskBatch
from tasktap.schemas.summaries import Thresholds
from tasktap.scripts.report.offline_diagnosis import OfflineDiagnosis, get_capture_end_times
from tasktap.sources.planner import plan_source

from support.pipeline_harness import read_in_steps


def diagnose_capture(path, thresholds=None):
    source = plan_source(str(path))
    diagnosis = OfflineDiagnosis(thresholds or Thresholds(), get_capture_end_times([source]))
    for index, plan in enumerate(source.channels):
        for event in read_in_steps(path, device=index):
            if isinstance(event, TaskBatch):
                event.channel = index + 1
                event.device = plan.device
                event.source = plan.source
                event.job = plan.job
            else:
                event = msgspec.structs.replace(event, channel=index + 1)
            diagnosis.add_event(event)
    return diagnosis.detect_findings()
