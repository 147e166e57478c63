"""The models `probed/` and `observed/`."""
