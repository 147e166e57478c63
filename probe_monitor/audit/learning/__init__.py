"""What an audit learns from its verdicts. It works on arrays, and reads no file."""
