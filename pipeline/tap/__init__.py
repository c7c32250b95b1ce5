"""The tap, a C library that reports device tasks from inside a job, and the environment that loads it."""
