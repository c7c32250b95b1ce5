"""Determines the kind of a task, for every source.

A source's own metadata comes first: a collective's arguments in a trace, the record type in a tap, or
the task type on Ascend. A kernel that the metadata leaves as compute is then classified by name: first by
the patterns in the settings, then by the vendors' names of communication kernels.
"""

import functools
import re

from tasktap.schemas.settings import KernelPatterns
from tasktap.schemas.wire import Kind
from tasktap.vendors.registry import list_vendors


class KernelClassifier:
    """Classifies kernels by name, as COMMUNICATION or COMPUTE."""

    def __init__(self, patterns: KernelPatterns) -> None:
        self._rules = [(Kind.COMPUTE, re.compile(pattern)) for pattern in patterns.compute]
        self._rules += [(Kind.COMMUNICATION, re.compile(pattern)) for pattern in patterns.communication]
        self.has_patterns = bool(self._rules)

    def classify_kernel(self, name: str, platform: str | None) -> Kind:
        """Return the kind of kernel `name`. If `platform` is None, only the configured patterns apply."""
        if not name:
            return Kind.COMPUTE
        for kind, pattern in self._rules:
            if pattern.search(name):
                return kind
        for vendor in list_vendors():
            if vendor.platform == platform and vendor.is_communication_kernel(name):
                return Kind.COMMUNICATION
        return Kind.COMPUTE


@functools.cache
def get_kernel_classifier(patterns: KernelPatterns) -> KernelClassifier:
    """Return one instance for equal `patterns`, so that it can be part of a cache key."""
    return KernelClassifier(patterns)


DEFAULT_KERNEL_CLASSIFIER = get_kernel_classifier(KernelPatterns())
