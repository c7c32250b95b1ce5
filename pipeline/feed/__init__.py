"""The writer side of the feed protocol: `tasktap.Feed`, which runs inside a job."""
