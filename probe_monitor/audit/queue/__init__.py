"""An audit on disk: its queue, its verdicts, and their way out to files and back."""
