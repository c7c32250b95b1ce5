"""The child processes of a run, and the libraries that only they and the commands use."""
