"""What an operator sees of requests: log records, totals and spans."""
