"""Sources of device records: captures, traces, recordings, feeds, the Ascend driver and synthetic workloads.

Each source has a planner and a reader. The planner (`planner.py`) runs in the supervisor, loads no compiled
code, and reports every error that it can before the run starts. The reader (`reader_factory.py`) runs in a
producer process and writes records to a channel's ring.
"""
