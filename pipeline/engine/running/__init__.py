"""What a running pipeline needs: executors, read-ahead, errors and counts."""
