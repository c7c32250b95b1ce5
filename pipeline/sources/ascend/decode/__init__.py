"""Numba kernels that convert device records and host launches into ring records.

`preprocessor` does the stateless part. `device_records` is the main loop, and calls `registrations` so that
each task's registration precedes its begin. The other modules track task id epochs and detect lost records.
"""
