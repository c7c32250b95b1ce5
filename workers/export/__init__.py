"""Writers that export task batches as CSV, JSON Lines, Parquet or Perfetto traces."""
