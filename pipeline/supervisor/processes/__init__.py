"""Starting, monitoring and restarting the child processes of a run."""
