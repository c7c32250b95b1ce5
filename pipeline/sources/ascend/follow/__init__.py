"""The `--follow` source: discovers and reads captures that the collector is still writing."""
