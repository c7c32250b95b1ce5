"""Creates the reader or the channel discovery for each kind of source, in the producer."""

from collections.abc import Callable, Sequence

from tasktap.schemas import source_plans
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.process_messages import AttachChannel
from tasktap.shm.channel import ChannelMemory
from tasktap.sources.ascend.capture.reader import open_capture
from tasktap.sources.ascend.driver.discovery import DriverDiscovery
from tasktap.sources.ascend.driver.reader import DriverReader
from tasktap.sources.ascend.follow.discovery import CaptureDiscovery
from tasktap.sources.ascend.follow.reader import GrowingCaptureReader
from tasktap.sources.base import ChannelDiscovery, SourceReader
from tasktap.sources.feed.reader import FeedReader
from tasktap.sources.kernel_classifier import KernelClassifier
from tasktap.sources.recordings.reader import RecordingReader
from tasktap.sources.synthetic.reader import SyntheticReader
from tasktap.sources.traces.reader import TraceReader

_DISCOVERY_CLASS_BY_KIND: dict[str, Callable[[str], ChannelDiscovery]] = {
    "ascend": DriverDiscovery,
    "captures": CaptureDiscovery,
}


def open_source_reader(
    channel: ChannelMemory,
    command: AttachChannel,
    saved_state: Sequence[bytes] | None,
    classifier: KernelClassifier,
) -> SourceReader:
    match plan := command.plan.reader:
        case source_plans.AscendCapturePlan():
            return open_capture(plan, saved_state, classifier)
        case source_plans.LiveCapturePlan():
            return GrowingCaptureReader(plan, saved_state, classifier)
        case source_plans.UnreadableChannelPlan():
            raise TasktapError(plan.error)
        case source_plans.AscendDriverPlan():
            return DriverReader(plan, command.plan.device, channel, saved_state)
        case source_plans.SyntheticWorkload():
            return SyntheticReader(plan, command.plan.device, command.opened_wall_ns, saved_state, classifier)
        case source_plans.TraceDevicePlan():
            return TraceReader(plan, channel.attachment_fd, saved_state)
        case source_plans.RecordedChannelPlan():
            return RecordingReader(plan, channel.identity, saved_state)
        case source_plans.FeedConnectionPlan():
            return FeedReader(plan, command.identity, channel.attachment_fd, channel, saved_state, classifier)


def create_channel_discovery(discovery_spec: str) -> ChannelDiscovery:
    """`discovery_spec` comes from the source's plan, and has the form KIND:ARGUMENT."""
    kind, _, argument = discovery_spec.partition(":")
    return _DISCOVERY_CLASS_BY_KIND[kind](argument)
