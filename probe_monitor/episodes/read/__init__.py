"""From files of any kind to episodes. `inputs.py` tells the kinds apart, and each format has a file."""
