"""From an episode to its score, alone or in a scan."""
