"""The run folder: the formats of its files, and how it is written, read and resumed."""
