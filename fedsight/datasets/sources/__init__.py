"""The kinds of data that `--data` can name. `reading.py` lists them, and says how to add one."""
