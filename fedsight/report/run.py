"""Moved to runs.finished. This goes once cli/model.py imports from there."""

from fedsight.runs.finished import Run

__all__ = ["Run"]
