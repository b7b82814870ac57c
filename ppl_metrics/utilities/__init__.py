"""Validation, configuration and formulas that the other packages share."""
