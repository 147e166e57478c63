"""`monitored`: watching a solver, and holding its flagged turns."""
