"""What Inspect calls."""
