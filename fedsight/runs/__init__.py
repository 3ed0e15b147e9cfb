"""The run folder: how it is written, read and resumed, and all that uses its stored model."""
