"""The observer behind `--record`, which writes a run's tasks and events as Parquet segments."""
