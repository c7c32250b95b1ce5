"""`tasktap doctor`: checks of the host, its libraries and its supervisor."""
