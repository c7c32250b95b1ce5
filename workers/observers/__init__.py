"""The observer process, and the built-in observers: watcher, metrics, recorder and bridge."""
