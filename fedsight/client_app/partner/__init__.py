"""A deployed site: its own file, its limits, and what it keeps beside that file."""
