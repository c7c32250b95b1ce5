"""ZeroMQ networking that the supervisor, the gateway and clients share: addresses, keys and limits."""
