"""`tasktap report`: aggregation of a finite run, offline diagnosis, comparison and text output."""
