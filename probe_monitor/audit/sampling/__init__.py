"""Which episodes to review, and what that shows about the rest. It works on arrays, and reads no file."""
