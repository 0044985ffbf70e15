"""What every benchmark shares: its rows, its timer, its models, and its child processes."""
