"""The sufficient statistics and formulas that the functions, the metric classes and the meter share."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_metrics.utilities import checks
from ppl_metrics.utilities.checks import Unit

NATS_PER_UNIT = {"nats": 1.0, "bits": math.log(2)}

SumValue = Any
"""A float while sums are accumulated on the host, or a float64 tensor when a metric is computed from them."""


class Sums(NamedTuple):
    """Sums over a set of tokens. Checkpoints depend on the field order."""

    nll: SumValue = 0.0  # in nats
    tokens: SumValue = 0.0
    nll_of_bytes: SumValue = 0.0  # of the tokens whose byte count is positive
    bytes: SumValue = 0.0
    # Over sequences, for the confidence interval:
    sequences: SumValue = 0.0
    nll_squared: SumValue = 0.0
    nll_times_tokens: SumValue = 0.0
    tokens_squared: SumValue = 0.0
    # Over tokens:
    correct: SumValue = 0.0
    entropy: SumValue = 0.0

    def merge(self, other: "Sums") -> "Sums":
        return Sums(*map(operator.add, self, other))

    def compute_cross_entropy(self, unit: Unit = "nats") -> Tensor:
        return convert_unit(self.nll / self.tokens, unit)

    def compute_perplexity(self) -> Tensor:
        return self.compute_cross_entropy().exp()

    def compute_bits_per_byte(self) -> Tensor:
        return convert_unit(self.nll_of_bytes / self.bytes, "bits")

    def compute_confidence_interval(self, confidence: float) -> tuple[Tensor, Tensor]:
        mean = self.compute_cross_entropy()
        squared_residuals = self.nll_squared - 2 * mean * self.nll_times_tokens + mean * mean * self.tokens_squared
        margin = compute_margin_of_error(squared_residuals, self.sequences, self.tokens, confidence)
        return (mean - margin).clamp(min=0).exp(), (mean + margin).exp()


def convert_unit(nats: Tensor, unit: Unit) -> Tensor:
    checks.check_choice("unit", unit, *NATS_PER_UNIT)
    return nats if unit == "nats" else nats / NATS_PER_UNIT[unit]


def is_negative_sum(total: float) -> bool:
    """Return whether a saved sum is negative by more than the rounding error of an NLL of 0."""
    return total < -1e-3


def compute_margin_of_error(
    squared_residuals: Tensor, sequence_count: Tensor, token_count: Tensor, confidence: float
) -> Tensor:
    """Return the half-width of the confidence interval of a per-token mean, or NaN for fewer than 2 sequences.

    Sequences are the independent units. `squared_residuals` is the sum over sequences of (nll - mean * tokens)².
    """
    standard_error = (squared_residuals.clamp(min=0) * sequence_count / (sequence_count - 1)).sqrt() / token_count
    quantiles = [_compute_t_quantile(confidence, count - 1) for count in sequence_count.flatten().tolist()]
    return standard_error * torch.tensor(quantiles, dtype=torch.float64, device="cpu").view(sequence_count.shape)


@functools.lru_cache(1024)
def _compute_t_quantile(confidence: float, degrees_of_freedom: float) -> float:
    """Return the t for which Student's distribution has probability `confidence` between -t and t.

    With t = sqrt(df) tan(angle), the angle's density is cos(angle)^(df - 1), which is easy to integrate numerically.
    """
    if degrees_of_freedom < 1:
        return math.nan
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees_of_freedom)), 4097)
    midpoints = (angles[1:] + angles[:-1]) / 2
    density = np.cos(midpoints) ** (degrees_of_freedom - 1)
    cdf = np.concatenate([[0], np.cumsum(density)])  # unnormalized, at each angle
    angle = np.interp(confidence * cdf[-1], cdf, angles)
    return math.sqrt(degrees_of_freedom) * math.tan(angle)
