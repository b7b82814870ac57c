"""The adapter for transformers' Trainer and its subclasses."""

from ppl_metrics.huggingface.trainer import PerplexityTrainer

__all__ = ["PerplexityTrainer"]
