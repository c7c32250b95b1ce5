"""Types and helpers that the vendors share with the monitor and with `tasktap doctor`."""
