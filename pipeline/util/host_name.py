"""The name of this host in the metrics and in the fleet."""

import os
import socket


def get_host_name() -> str:
    """Return `$NODE_NAME`, or else the hostname. In a pod, the hostname is the pod's name, not the node's."""
    return os.environ.get("NODE_NAME") or socket.gethostname()
