"""Reading and writing the files that users hand over."""
