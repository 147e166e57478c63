"""From messages to tokens to activations."""
