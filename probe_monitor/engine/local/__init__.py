"""Running a model in this process."""
