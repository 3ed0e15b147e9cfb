"""Moved to runs.cautions. This goes once cli/model.py imports from there."""

from fedsight.runs.cautions import cautions_of

__all__ = ["cautions_of"]
