"""Reduction of token batches to totals over batches and ranks, and of totals to metrics. See totals.py first."""
