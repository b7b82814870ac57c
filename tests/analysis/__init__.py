"""Tests of `ppl_metrics.analysis`."""
