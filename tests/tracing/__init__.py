"""Tests of `ppl_metrics.tracing`."""
