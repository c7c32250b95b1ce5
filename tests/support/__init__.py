"""Shared test helpers: capture builders, process control and in-process pipeline harnesses."""
