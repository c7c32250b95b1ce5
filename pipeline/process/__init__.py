"""The runtime of a child process: start-up, the connection to the supervisor, and the channel loop."""
