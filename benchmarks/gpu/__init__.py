"""The check of a machine with a GPU, which needs no network. `make gpu-check` runs it."""
