"""Everything that plugs into Inspect or reads its logs."""
