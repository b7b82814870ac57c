"""Tests of `PerplexityCallback` with a Lightning Trainer."""
