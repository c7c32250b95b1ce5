"""The source that replays a recording written by `run --record`."""
