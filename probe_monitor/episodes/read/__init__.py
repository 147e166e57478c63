"""From files of any kind to episodes. `inputs.py` is the way in, and each format has a file."""
