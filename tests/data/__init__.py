"""Tests of `ppl_metrics.data`."""
