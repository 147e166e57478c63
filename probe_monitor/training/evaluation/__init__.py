"""How well a probe does, beside its controls."""
