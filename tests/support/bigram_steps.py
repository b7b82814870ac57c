"""Step functions for `Bigram` that compute its loss in different ways. All must yield the exact perplexity."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ppl_metrics import functional
from tests.support.models import compute_mean_loss
from tests.support.tracing import compute_ce

CRITERION = nn.CrossEntropyLoss()


def compute_unreduced_loss(module, x, y):
    """Return per-token losses with padding scored as token 0, so the caller must apply a mask."""
    return compute_ce(module(x), y.clamp(min=0), reduction="none").view_as(y)


def add_to_loss_in_place(module, x, y):
    loss = compute_ce(module(x), y, reduction="sum")
    loss += 3
    return loss


def mask_losses_in_place(module, x, y):
    nll = compute_ce(module(x), y.clamp(min=0), reduction="none")
    nll.view_as(y)[:, 3:].mul_(y[:, 3:] != -100)
    nll.view_as(y)[:, :3].masked_fill_(y[:, :3] == -100, 0)
    return nll.sum()


def zero_losses_in_place(module, x, y):
    nll = compute_unreduced_loss(module, x, y)
    nll[y == -100] = 0
    nll *= x >= 0
    return nll.mean()


def compute_chunk_losses(module, x, y, dim, **options):
    chunks = zip(module(x).chunk(3, dim), y.chunk(3, dim), strict=True)
    return [compute_ce(logits, target, **options) for logits, target in chunks]


SUPPORTED_STEPS = {
    "sum": lambda m, x, y: compute_ce(m(x), y, reduction="sum"),
    "classes on axis 1": lambda m, x, y: F.cross_entropy(input=m(x).transpose(1, 2), target=y),
    "shared module": lambda m, x, y: CRITERION(m(x).flatten(0, 1), y.flatten()),
    "module": lambda m, x, y: nn.CrossEntropyLoss()(m(x).flatten(0, 1), y.flatten()),
    "nll_loss": lambda m, x, y: F.nll_loss(m(x).log_softmax(-1).flatten(0, 1), y.flatten()),
    "NLLLoss": lambda m, x, y: nn.NLLLoss(reduction="sum")(F.log_softmax(m(x).transpose(1, 2), dim=1), y),
    "custom ignore_index": lambda m, x, y: compute_ce(m(x), y.masked_fill(y == -100, 99), ignore_index=99),
    "time-major": lambda m, x, y: compute_ce(m(x.T), y.T),
    "selected": lambda m, x, y: F.cross_entropy(m(x)[y != -100], y[y != -100]),
    "smoothed": lambda m, x, y: compute_ce(m(x), y, label_smoothing=0.2),
    "weighted": lambda m, x, y: compute_ce(m(x), y, weight=torch.linspace(1, 3, 11, dtype=m.dtype, device=x.device)),
    "z-loss": lambda m, x, y: compute_ce(m(x), y) + m(x).logsumexp(-1).square().mean(),
    "changed in place": add_to_loss_in_place,
    "auxiliary classifier": lambda m, x, y: compute_ce(m(x)[:, 0, :3], x[:, 0] % 3) + compute_ce(m(x), y),
    "soft targets": lambda m, x, y: F.cross_entropy(m(x)[0], m(x)[-1].softmax(-1)) + compute_ce(m(x), y),
    "twice": lambda m, x, y: compute_ce(m(x), y, label_smoothing=0.1) + F.cross_entropy(m(x).transpose(1, 2), y),
    "time chunks": lambda m, x, y: sum(compute_chunk_losses(m, x, y, 1, reduction="sum")),
    "chunks of rows": lambda m, x, y: sum(compute_chunk_losses(m, x.flatten(), y.flatten(), 0, reduction="sum")),
    "unreduced chunks": lambda m, x, y: torch.cat(compute_chunk_losses(m, x, y, 1, reduction="none")).sum() / 9,
    "reentrant checkpoint": lambda m, x, y: checkpoint(compute_ce, m(x), y, use_reentrant=True),
    "checkpoint": lambda m, x, y: checkpoint(compute_mean_loss, m, x, y, use_reentrant=False),
    "multiplied by mask": lambda m, x, y: (
        (compute_unreduced_loss(m, x, y) * (y != -100).float()).sum() / (y != -100).sum()
    ),
    "mask first": lambda m, x, y: torch.sum((y != -100).view(-1) * compute_unreduced_loss(m, x, y).view(-1)),
    "indexed by a mask": lambda m, x, y: compute_unreduced_loss(m, x, y)[y != -100].mean(),
    "where": lambda m, x, y: torch.where(y == -100, 0.0, compute_unreduced_loss(m, x, y)).sum(),
    "by sequence": lambda m, x, y: (
        compute_unreduced_loss(m, x, y).masked_fill(y == -100, 0).sum(1) / (y != -100).sum(1)
    ).mean(),
    "zeroed": zero_losses_in_place,
    "masked through views": mask_losses_in_place,
    "manual": lambda m, x, y: -(m(x).log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[..., 0] * (y >= 0)).sum(),
    "functional.cross_entropy": lambda m, x, y: functional.cross_entropy(m(x), y),
}
if hasattr(F, "linear_cross_entropy"):
    SUPPORTED_STEPS["linear"] = lambda m, x, y: F.linear_cross_entropy(
        F.one_hot(x.flatten(), 11).to(m.dtype), m.table.weight.T, y.flatten()
    )
