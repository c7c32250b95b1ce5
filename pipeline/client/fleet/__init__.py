"""The reader of many hosts' events from NATS JetStream. See docs/reference/fleet.md."""
