"""The observer behind `--metrics`, which serves a run's counters, gauges and health to Prometheus."""
