"""Tests of `ppl_metrics.aggregation`."""
