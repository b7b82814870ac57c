"""Loss functions that exclude padding tokens in different ways."""

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from tests.support.tracing import PAD, VOCAB_SIZE, compute_ce, compute_token_losses


def compute_loss_with_mutated_mask(logits, target):
    is_unfinished, loss = torch.ones(len(target), dtype=torch.bool), 0
    for t in range(target.shape[1]):
        is_unfinished = is_unfinished.clone() if torch.is_grad_enabled() else is_unfinished
        is_unfinished &= target[:, t] != PAD
        loss = loss + (compute_token_losses(logits[:, t], target[:, t]) * is_unfinished).sum()
    return loss


def compute_loss_in_buffer(logits, target):
    losses = torch.zeros(target.shape)
    for t in range(target.shape[1]):
        losses[:, t] = compute_token_losses(logits[:, t], target[:, t])
    return losses[target != PAD].mean()


def compute_loss_masked_via_views(logits, target):
    losses = compute_ce(logits, target, reduction="none")
    losses.view_as(target)[:, 3:].mul_(target[:, 3:] != PAD)
    losses.view_as(target)[:, :3].masked_fill_(target[:, :3] == PAD, 0)
    return losses.sum()


def compute_scalar_losses(logits, target):
    return [F.cross_entropy(row, token) for row, token in zip(logits.flatten(0, 1), target.flatten(), strict=True)]


def compute_loss_and_read_max(logits, target):
    losses = compute_token_losses(logits, target) * (target != PAD)
    losses.detach().max().item()
    return losses.sum()


def compute_packed_loss(logits, target):
    lengths = (target != PAD).sum(1)
    return compute_ce(
        *(
            pack_padded_sequence(tensor, lengths, batch_first=True, enforce_sorted=False).data
            for tensor in (logits, target)
        )
    )


def compute_loss_on_sorted_rows(logits, target):
    order = (target != PAD).sum(1).argsort()
    return compute_ce(logits[order], target[order].clamp(min=0), ignore_index=PAD)


def average_nonzero_losses(logits, target):
    losses = compute_ce(logits, target, ignore_index=PAD, reduction="none")
    return losses[losses > 0].mean()


MASKED_LOSSES = {
    "class weight 0": lambda logits, target: compute_ce(logits, target, weight=(torch.arange(VOCAB_SIZE) != PAD) * 2.0),
    "mask changed in place": compute_loss_with_mutated_mask,
    "matrix product": lambda logits, target: (
        compute_token_losses(logits, target).flatten() @ (target != PAD).flatten().float()
    ),
    "mean of means": lambda logits, target: (
        (compute_token_losses(logits, target) * (target != PAD)).sum(1) / (target != PAD).sum(1)
    ).mean(),
    "low-loss rows recomputed": lambda logits, target: compute_ce(
        logits[low_loss_rows := (compute_token_losses(logits, target) * (target != PAD)).sum(1).argsort()[:3]],
        target[low_loss_rows],
    ),
    "per-row values only": lambda logits, target: (
        ((compute_token_losses(logits, target) * (target != PAD)).sum(1) / (target != PAD).sum(1)).exp().tolist()
    ),
    "buffer": compute_loss_in_buffer,
    "guarded against NaN": lambda logits, target: (
        torch.where((losses := compute_token_losses(logits, target)).isfinite(), losses, 0) * (target != PAD)
    ).sum(),
    "index_add": lambda logits, target: (
        torch.zeros(len(target), device=target.device)
        .index_add(0, (target != PAD).nonzero()[:, 0], compute_token_losses(logits, target)[target != PAD])
        .mean()
    ),
    "views": compute_loss_masked_via_views,
    "scalars, masked": lambda logits, target: (
        torch.stack(compute_scalar_losses(logits, target)) * (target.flatten() != PAD)
    ).sum(),
    "scalars, filtered": lambda logits, target: sum(
        loss
        for loss, token in zip(compute_scalar_losses(logits, target), target.flatten(), strict=True)
        if token != PAD
    ),
    "maximum read on the host": compute_loss_and_read_max,
    "nonzero only": average_nonzero_losses,
    "keyword arguments": lambda logits, target: torch.sum(
        input=torch.cat(tensors=[F.cross_entropy(input=logits.mT, target=target, reduction="none")]) * (target > 0)
    ),
    "packed": compute_packed_loss,
    "sorted": compute_loss_on_sorted_rows,
}
