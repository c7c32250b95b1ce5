"""Reads a capture's host records as *launches*: task ids with their names, types and HCCL attributes.

`launch_log` is the entry point. It merges the task_track series (`task_tracks`, `buffered_tracks`), and adds
operator names (`span_window`, `span_lookup`) and HCCL attributes (`collectives`).
"""
