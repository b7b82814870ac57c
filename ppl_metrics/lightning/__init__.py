"""The Lightning adapter, which schedules tracing, syncing and logging. No other package imports Lightning."""

from ppl_metrics.lightning.callback import PerplexityCallback

__all__ = ["PerplexityCallback"]
