"""The layouts that `--data` can have. `reading.py` chooses among them."""
