"""The job file: what it may say, and reading it and the files that it names."""
