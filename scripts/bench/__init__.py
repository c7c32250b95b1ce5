"""`tasktap bench`: measurements of throughput, overhead and latency on this host."""
