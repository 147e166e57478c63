"""From labelled episodes to examples that a model has read."""
