"""The worker process, which assembles ring records into tasks and publishes them as messages."""
