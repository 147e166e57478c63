"""The entry point that Inspect loads on every eval."""
