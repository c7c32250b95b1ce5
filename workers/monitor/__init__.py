"""The child processes that discover endpoints, and that poll their health."""
