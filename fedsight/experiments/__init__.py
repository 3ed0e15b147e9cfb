"""`fedsight benchmark`: studies that are repeated over seeds, in one process.

`benchmark` turns flags into jobs, `sweep` does those that its folder lacks, and `report` writes
the tables. Each method has its studies, and the trial on which they are measured.
"""
