"""Seeded random steps that compose shifts, layouts, masks, splits and reductions, with float64 reference values."""

import random
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from tests.support.helpers import compute_reference_nll

VOCAB_SIZE, PAD = 13, 0

# Each function returns the logits and the aligned targets.
SHIFTS = {
    "slice": lambda model, ids: (model(ids[:, :-1]), ids[:, 1:]),
    "slice the logits": lambda model, ids: (model(ids)[..., :-1, :].contiguous(), ids[..., 1:].contiguous()),
    "narrow": lambda model, ids: (model(ids).narrow(1, 0, ids.shape[1] - 1), ids.narrow(1, 1, ids.shape[1] - 1)),
    "pad": lambda model, ids: (model(ids), F.pad(ids, (0, 1), value=PAD)[:, 1:]),
    "cat": lambda model, ids: (model(ids), torch.cat([ids[:, 1:], torch.full_like(ids[:, :1], PAD)], 1)),
    "roll": lambda model, ids: (model(ids), ids.roll(-1, 1).index_fill(1, torch.tensor([ids.shape[1] - 1]), PAD)),
    "assign": lambda model, ids: (model(ids), shift_by_assignment(ids)),
}

# Each function rearranges a tensor whose first `ndim` dimensions are those of the target.
LAYOUTS = {
    "transpose": lambda tensor, ndim: tensor.transpose(0, ndim - 1),
    "flatten": lambda tensor, ndim: tensor.flatten(0, ndim - 1),
    "reshape": lambda tensor, ndim: tensor.reshape(-1, *tensor.shape[ndim:]),
    "contiguous": lambda tensor, ndim: tensor.contiguous(),
    "clone": lambda tensor, ndim: tensor.clone(),
    "unsqueeze": lambda tensor, ndim: tensor.unsqueeze(0) if ndim < 3 else tensor,
    "split and cat": lambda tensor, ndim: torch.cat(tensor.split(2)),
    "unbind and stack": lambda tensor, ndim: torch.stack(tensor.unbind()),
    "index all rows": lambda tensor, ndim: tensor[torch.arange(len(tensor))],
    "move": lambda tensor, ndim: tensor.to("cpu"),
}


def shift_by_assignment(ids):
    target = torch.zeros_like(ids)
    target[:, :-1] = ids[:, 1:]
    return target


def move_classes_to_dim_1(logits):
    return logits.movedim(-1, 1) if logits.ndim > 2 else logits


# Each function returns per-token losses, or passes `reduction` on to the loss function.
LOSS_CALLS = {
    "cross_entropy": lambda logits, target, **options: F.cross_entropy(
        move_classes_to_dim_1(logits), target, **options
    ),
    "flat": lambda logits, target, **options: F.cross_entropy(
        logits.reshape(-1, VOCAB_SIZE), target.reshape(-1), **options
    ),
    "module": lambda logits, target, **options: torch.nn.CrossEntropyLoss(**options)(
        move_classes_to_dim_1(logits), target
    ),
    "smoothed": lambda logits, target, **options: F.cross_entropy(
        move_classes_to_dim_1(logits), target, label_smoothing=0.1, **options
    ),
    "nll_loss": lambda logits, target, **options: F.nll_loss(
        move_classes_to_dim_1(logits.log_softmax(-1)), target, **options
    ),
    "nll_loss, classes on dim 1": lambda logits, target, **options: F.nll_loss(
        F.log_softmax(move_classes_to_dim_1(logits), min(1, logits.ndim - 1)), target, **options
    ),
}
MANUAL_LOSSES = {
    "gather": lambda logits, target: -logits.log_softmax(-1).gather(-1, target.unsqueeze(-1)).squeeze(-1),
    "negate first": lambda logits, target: (-F.log_softmax(logits, dim=-1)).take_along_dim(target[..., None], -1)[
        ..., 0
    ],
    "index": lambda logits, target: (
        -logits.log_softmax(-1).reshape(-1, VOCAB_SIZE)[torch.arange(target.numel()), target.reshape(-1)]
    ),
    "logsumexp": lambda logits, target: logits.logsumexp(-1) - logits.gather(-1, target[..., None])[..., 0],
    "one-hot": lambda logits, target: -(logits.log_softmax(-1) * F.one_hot(target, VOCAB_SIZE)).sum(-1),
    "softmax": lambda logits, target: -logits.softmax(-1).gather(-1, target[..., None]).log()[..., 0],
    "categorical": lambda logits, target: -torch.distributions.Categorical(logits=logits.float()).log_prob(target),
}


def mask_by_assignment(losses, mask):
    losses = losses.clone()
    losses[~mask] = 0
    return losses


MASKS = {
    "multiply": lambda losses, mask: losses * mask,
    "multiply by floats": lambda losses, mask: mask.to(losses.dtype) * losses,
    "in place": lambda losses, mask: losses.clone().mul_(mask),
    "where": lambda losses, mask: torch.where(mask, losses, 0.0),
    "masked_fill": lambda losses, mask: losses.masked_fill(~mask, 0),
    "assign": mask_by_assignment,
    "index": lambda losses, mask: losses[mask],
    "masked_select": lambda losses, mask: losses.masked_select(mask),
    "nonzero": lambda losses, mask: losses.flatten()[mask.flatten().nonzero()[:, 0]],
    "dot": lambda losses, mask: (losses.flatten().float() @ mask.flatten().float())[None],
    "einsum": lambda losses, mask: torch.einsum("...,...->...", losses.float(), mask.float()),
    "weights": lambda losses, mask: losses * (mask * (1 + torch.arange(mask.shape[-1]))),
    "focal": lambda losses, mask: (1 - (-losses).exp()) ** 2 * losses * mask,
}
REDUCTIONS = {
    "sum": lambda losses: losses.sum(),
    "scaled": lambda losses: 0.5 * losses.float().sum() / 7,
    "last axis first": lambda losses: losses.sum(-1).sum(),
    "cumsum": lambda losses: F.pad(losses.flatten(), (1, 0)).cumsum(0)[-1],
    "torch.sum": lambda losses: torch.sum(losses.double()).float(),
}
SPLITS = {
    "unsplit": lambda tensor, ndim: [tensor],
    "chunks": lambda tensor, ndim: tensor.chunk(3),
    "chunks of the last axis": lambda tensor, ndim: tensor.split(2, ndim - 1),
    "slices": lambda tensor, ndim: [tensor[i : i + 3] for i in range(0, len(tensor), 3)],
    "loop": lambda tensor, ndim: (
        [tensor.select(ndim - 1, i) for i in range(tensor.shape[ndim - 1])] if ndim > 1 else [tensor]
    ),
}
COMBINERS = {"sum": sum, "stack": lambda sums: torch.stack(sums).mean()}


class GeneratedStep(NamedTuple):
    names: list[str]  # the chosen variants and the dtype
    ids: torch.Tensor
    step: object
    has_gradient: bool
    nll: np.ndarray  # [batch, time], 0 for padding
    scored: np.ndarray  # [batch, time], False for padding


def generate_step(seed):
    rng, generator, names = random.Random(seed), torch.Generator().manual_seed(seed), []

    def choose_variant(variants):
        names.append(rng.choice(list(variants)))
        return variants[names[-1]]

    batch_size, length = rng.randint(1, 5), rng.randint(3, 9)
    ids = torch.randint(1, VOCAB_SIZE, (batch_size, length), generator=generator)
    ids *= torch.arange(length) < torch.randint(2, length + 1, (batch_size, 1), generator=generator)
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64])
    model = torch.nn.Embedding.from_pretrained(
        torch.randn(VOCAB_SIZE, VOCAB_SIZE, generator=generator).to(dtype), freeze=False
    )
    shift, layouts = choose_variant(SHIFTS), [choose_variant(LAYOUTS) for _ in range(rng.randint(0, 3))]
    split, combine, apply_mask, reduce = (
        choose_variant(SPLITS),
        choose_variant(COMBINERS),
        choose_variant(MASKS),
        choose_variant(REDUCTIONS),
    )
    padding = choose_variant(
        {name: name for name in ("ignore_index", "-100", "class weight", "select", "mask", "manual")}
    )
    loss_call = choose_variant(MANUAL_LOSSES if padding == "manual" else LOSS_CALLS)

    def compute_loss(logits, target):
        mask = target != PAD
        if padding == "ignore_index":
            return loss_call(logits, target, ignore_index=PAD, reduction="sum")
        if padding == "-100":
            return reduce(loss_call(logits, target.masked_fill(~mask, -100), reduction="none"))
        if padding == "class weight":
            return loss_call(logits, target, weight=(torch.arange(VOCAB_SIZE) != PAD).to(dtype), reduction="sum")
        if padding == "select":
            return loss_call(logits[mask], target[mask], reduction="sum")
        losses = loss_call(logits, target) if padding == "manual" else loss_call(logits, target, reduction="none")
        return reduce(apply_mask(losses.view_as(target), mask))

    def run_step(batch):
        logits, target = shift(model, batch["ids"])
        for layout in layouts:
            logits, target = layout(logits, target.ndim), layout(target, target.ndim)
        return combine(
            [compute_loss(*pair) for pair in zip(split(logits, target.ndim), split(target, target.ndim), strict=True)]
        )

    target = ids[:, 1:].masked_fill(ids[:, 1:] == PAD, -100)
    nll = compute_reference_nll(model(ids[:, :-1]), target)
    return GeneratedStep([*names, str(dtype)], ids, run_step, rng.random() < 0.5, nll, target.numpy() != -100)


def compute_expected_values(case):
    values = {"ce": case.nll.sum() / case.scored.sum(), "tokens": case.scored.sum()}
    for row, (nll, scored) in enumerate(zip(case.nll, case.scored, strict=True)):
        values[f"ce/{row}"] = nll.sum() / scored.sum()
    for bucket_start in (1, 2, 4, 8):
        nll, scored = (array[:, bucket_start - 1 : 2 * bucket_start - 1] for array in (case.nll, case.scored))
        if scored.any():
            values[f"ce_position/{bucket_start}-{2 * bucket_start - 1}"] = nll.sum() / scored.sum()
    return values
