"""Kernels that reduce each row of logits to its NLL. Inputs are validated already, and are never modified.

A row holds the logits of one position. dispatch.py selects cpu.py, cuda.py or reference.py, and autograd.py adds the
gradient. linear.py and sharded.py score rows that are never materialized whole.
"""

from ppl_metrics.scoring import sharded
from ppl_metrics.scoring.autograd import entropy, soft_target_nll, sum_token_nll, token_nll
from ppl_metrics.scoring.dispatch import score_rows, score_traced_rows
from ppl_metrics.scoring.linear import LinearHead, linear_token_nll, score_linear_head
from ppl_metrics.scoring.reference import RowScores, get_result_dtype

TRACED_FUNCTIONS = ("token_nll", "linear_token_nll")
"""The functions that a `TorchFunctionMode` intercepts, so that a step can use them as its loss."""
TRACED_COMPILED_FUNCTIONS = (*TRACED_FUNCTIONS, "score_rows.default", "linear_token_nll.default")

__all__ = [
    "LinearHead",
    "RowScores",
    "entropy",
    "get_result_dtype",
    "linear_token_nll",
    "score_linear_head",
    "score_rows",
    "score_traced_rows",
    "sharded",
    "soft_target_nll",
    "sum_token_nll",
    "token_nll",
]
