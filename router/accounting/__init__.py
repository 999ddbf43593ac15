"""What became of each request: its record, and the log, metrics and traces made from it."""
