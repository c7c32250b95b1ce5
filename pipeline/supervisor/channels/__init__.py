"""The channels of a run: pending, open and archived, and their assignment to child processes."""
