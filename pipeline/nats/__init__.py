"""The NATS JetStream connection, streams and payload codec that the bridge and the fleet reader share."""
