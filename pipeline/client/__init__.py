"""The subscriber and control client. The `tasktap` package exports its public names."""
