"""The nouns that every part shares: an episode, its turns, its score, its reviews and the gate's outcome."""
