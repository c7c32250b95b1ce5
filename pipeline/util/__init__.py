"""Small utilities that depend only on `tasktap.schemas`."""
