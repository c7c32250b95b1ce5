"""`tasktap exec`: runs a job with the tap loaded, and optionally writes its tasks to a file."""
