"""Models and assertions shared by the tracing and analysis tests. None of them requires a Trainer."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ppl_metrics import PerplexityMeter
from tests.support.helpers import approx, compute_reference_nll

VOCAB_SIZE, PAD = 24, 0
parametrize_grad_mode = pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.inference_mode], ids=["train", "evaluate"]
)


def make_padded_ids(rows=6, length=10, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, VOCAB_SIZE, (rows, length), generator=generator)
    lengths = torch.randint(3, length + 1, (rows, 1), generator=generator)
    lengths[0], lengths[-1] = length, 3
    return ids * (torch.arange(length) < lengths)


def compute_ce(logits, target, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.reshape(-1), **options)


def compute_token_losses(logits, target):
    """Return the unreduced cross-entropy, including at padding positions."""
    return compute_ce(logits, target, reduction="none").view_as(target)


class CausalModel(nn.Embedding):
    """A bigram model that also returns its loss if `labels` is passed."""

    def __init__(self):
        super().__init__(VOCAB_SIZE, VOCAB_SIZE)

    def forward(self, ids, labels=None, memory=0):
        logits = super().forward(ids) + memory
        return logits if labels is None else (logits, compute_ce(logits, labels, ignore_index=PAD))


class ModelCollection(nn.Module):
    """A student, two teachers (frozen and not frozen), and auxiliary heads with other numbers of classes."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher, self.unflagged = CausalModel(), CausalModel().requires_grad_(False), CausalModel()
        self.wide, self.tags, self.small = nn.Linear(VOCAB_SIZE, 100), nn.Linear(VOCAB_SIZE, 5), nn.Embedding(12, 12)


def compute_meter_metrics(meter):
    return {key: value.item() for key, value in meter.compute().items()}


def trace_step(step, batch, mode=contextlib.nullcontext, **options):
    meter = PerplexityMeter(**options)
    with mode(), meter.watch(batch):
        step()
    return compute_meter_metrics(meter)


def assert_metrics_match(metrics, logits, target, mask=None, suffix=""):
    mask = target != PAD if mask is None else mask
    nll = compute_reference_nll(logits, target.masked_fill(~mask, -100)).sum()
    expected = {f"ppl{suffix}": math.exp(nll / mask.sum().item()), f"tokens{suffix}": mask.sum().item()}
    assert {key: metrics[key] for key in expected} == approx(expected)
