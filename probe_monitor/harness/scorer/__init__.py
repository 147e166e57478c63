"""A probe as a scorer, for Inspect, Scout and ControlArena."""
