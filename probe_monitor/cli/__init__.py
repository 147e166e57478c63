"""The `probe-monitor` command."""
