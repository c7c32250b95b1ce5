"""The monitored network endpoints of a run: their monitor processes, states and events."""
