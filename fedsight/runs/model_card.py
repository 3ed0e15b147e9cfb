"""Moved to report.model_card. This goes once cli/model.py imports from there."""

from fedsight.report.model_card import model_card

__all__ = ["model_card"]
