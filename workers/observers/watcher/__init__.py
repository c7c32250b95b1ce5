"""The built-in observer that detects stalls and stragglers in a live run.

`task_counters` and `summarizer` turn batches and snapshots into summaries, and load Numba. `observer` passes
the summaries to the detector, and `stall_trace` saves the tasks that preceded a stall.
"""
