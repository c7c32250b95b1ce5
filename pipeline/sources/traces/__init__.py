"""The source for PyTorch profiler traces: the Chrome trace files that Kineto writes for GPUs."""
