"""Losses implemented with tensor operations or with this package's functions, instead of `F.cross_entropy` on ids."""

import torch
import torch.nn.functional as F
from torch import nn

from ppl_metrics import Perplexity, functional
from tests.support.tracing import PAD, VOCAB_SIZE


def gather_log_probs(logits, target):
    return logits.log_softmax(-1).gather(-1, target[..., None])[..., 0]


def compute_two_term_smoothed_loss(logits, target):
    log_probs, padding = F.log_softmax(logits, dim=-1), target.unsqueeze(-1).eq(PAD)
    nll, smoothing_loss = -log_probs.gather(dim=-1, index=target.unsqueeze(-1)), -log_probs.sum(dim=-1, keepdim=True)
    nll.masked_fill_(padding, 0.0)
    smoothing_loss.masked_fill_(padding, 0.0)
    return 0.9 * nll.sum() + 0.1 / VOCAB_SIZE * smoothing_loss.sum()


def make_smoothed_inputs(logits, target):
    soft_targets = torch.full_like(logits, 0.1 / VOCAB_SIZE).detach().flatten(0, 1)
    return (
        logits.log_softmax(-1).flatten(0, 1),
        soft_targets.scatter_(1, target.reshape(-1, 1), 0.9),
        target.flatten() == PAD,
    )


def compute_kl_with_zero_rows(logits, target):
    log_probs, soft_targets, padding = make_smoothed_inputs(logits, target)
    soft_targets[padding] = 0
    return nn.KLDivLoss(reduction="sum")(log_probs, soft_targets)


def compute_masked_kl(logits, target):
    log_probs, soft_targets, padding = make_smoothed_inputs(logits, target)
    return F.kl_div(log_probs, soft_targets, reduction="none").masked_fill(padding.unsqueeze(1), 0).sum()


MANUAL_LOSSES = {
    "gather": lambda logits, target: -(gather_log_probs(logits, target) * (target != PAD)).sum(),
    "classes on dim 1": lambda logits, target: (
        -logits.mT.log_softmax(1).gather(1, target[:, None])[:, 0][target != PAD].mean()
    ),
    "indexed": lambda logits, target: (
        -(logits.log_softmax(-1)[torch.arange(6)[:, None], torch.arange(9), target] * (target != PAD)).sum()
    ),
    "selected by index": lambda logits, target: (
        -logits.log_softmax(-1)[(*(target != PAD).nonzero().T, target[target != PAD])].mean()
    ),
    "logsumexp": lambda logits, target: (logits.logsumexp(-1) - logits.gather(-1, target[..., None])[..., 0])[
        target != PAD
    ].mean(),
    "compared with a range": lambda logits, target: (
        -((logits.log_softmax(-1) * (target[..., None] == torch.arange(VOCAB_SIZE))).sum(-1) * (target != PAD)).sum()
    ),
    "smoothed one-hot": lambda logits, target: (
        -(
            ((0.9 * (one_hot := torch.eye(VOCAB_SIZE)[target]) + 0.1 * (1 - one_hot)) * logits.log_softmax(-1)).sum(-1)
            * (target != PAD)
        ).sum()
    ),
    "one-hot soft targets": lambda logits, target: F.cross_entropy(
        logits.flatten(0, 1), (F.one_hot(target, VOCAB_SIZE) * (target != PAD)[..., None]).flatten(0, 1).to(logits)
    ),
    "smoothed in two terms": compute_two_term_smoothed_loss,
    "kl_div with zero rows": compute_kl_with_zero_rows,
    "kl_div masked afterwards": compute_masked_kl,
    "functional.cross_entropy": lambda logits, target: functional.cross_entropy(logits, target, PAD),
    "functional.perplexity": lambda logits, target: functional.perplexity(
        logits, target, mask=target != PAD, average="sequence"
    ).log(),
    "functional.token_nll": lambda logits, target: (functional.token_nll(logits, target) * (target != PAD)).sum(),
    "functional.linear_token_nll": lambda logits, target: functional.linear_token_nll(
        logits, torch.eye(VOCAB_SIZE).to(logits), target, None, PAD
    ).sum(),
    "Perplexity metric": lambda logits, target: Perplexity(PAD)(logits, target),
}
