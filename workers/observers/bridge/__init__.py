"""The built-in observer that sends a run to the fleet."""
