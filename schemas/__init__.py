"""Definitions of the memory layouts, messages and file formats that cross a process boundary."""
