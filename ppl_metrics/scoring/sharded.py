"""Scores rows whose vocabulary is split into slices: the shards of a DTensor, or the tiles of a linear head.

The ordinary kernel scores each slice, and `merge_slices` combines a few statistics per row, so the logits are never
gathered. For a DTensor, every rank of the mesh must make the call, and every rank receives the scores of all rows.
"""

from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from ppl_metrics.scoring import dispatch, reference
from ppl_metrics.scoring.reference import RowScores

DTensor = Any  # importing the class is slow


class _LocalShard(NamedTuple):
    """The part of the logits that this rank holds."""

    logits: Tensor
    rows: tuple[slice, ...]  # its index on the leading axes
    first_column: int


def score_rows(logits: DTensor, ids: Tensor, scored: Tensor, logit_metrics: tuple[str, ...]) -> RowScores:
    """Score without a gradient. `ids` and `scored` are plain tensors that cover all rows."""
    logits = _redistribute_to_shards(logits.detach())
    shard = _get_local_shard(logits)
    statistics = score_slice(shard.logits, shard.first_column, ids[shard.rows], scored[shard.rows], logit_metrics)

    # The statistics are sharded like the logits, with one slice per vocabulary shard.
    vocabulary_axis = logits.ndim - 1
    slice_count = 1
    for mesh_axis, placement in enumerate(logits.placements):
        if placement.is_shard(vocabulary_axis):
            slice_count *= logits.device_mesh.size(mesh_axis)
    global_layout = torch.empty((*ids.shape, slice_count, statistics.shape[-1]), device="meta")
    distributed = type(logits).from_local(
        statistics.unsqueeze(-2),
        logits.device_mesh,
        logits.placements,
        shape=global_layout.shape,
        stride=global_layout.stride(),
    )
    return merge_slices(distributed.full_tensor().movedim(-2, 0), scored, logit_metrics)


def score_differentiable(logits: DTensor, ids: Tensor | None, scored: Tensor) -> Tensor:
    """Return each row's differentiable NLL or, if `ids` is None, its entropy."""
    logits = _redistribute_to_shards(logits)
    if ids is None:
        scores = score_rows(logits, torch.zeros_like(scored, dtype=torch.int64), scored, ("entropy",))
        assert scores.entropy is not None
        scores = scores._replace(nll=scores.entropy)
    else:
        scores = score_rows(logits, ids, scored, ())
    if not (logits.requires_grad and torch.is_grad_enabled()):
        return scores.nll
    shard = _get_local_shard(logits)
    value: Tensor = _ShardGradient.apply(shard.logits, shard, ids, scored, scores)
    return value


def _redistribute_to_shards(logits: DTensor) -> DTensor:
    """Redistribute partial sums and strided shards to plain shards of the vocabulary axis."""
    from torch.distributed.tensor import Shard  # late, because the import is slow

    placements = [
        placement if placement.is_replicate() or type(placement) is Shard else Shard(logits.ndim - 1)
        for placement in logits.placements
    ]
    return logits.redistribute(placements=placements)


def _get_local_shard(logits: DTensor) -> _LocalShard:
    """Return this rank's logits and their offsets. The last shards of an axis may be short or empty."""
    starts = [0] * logits.ndim
    lengths = list(logits.shape)
    for mesh_axis, placement in enumerate(logits.placements):
        if placement.is_shard():
            axis = placement.dim
            shard_count, rank = logits.device_mesh.size(mesh_axis), logits.device_mesh.get_local_rank(mesh_axis)
            lengths[axis], offset = placement.local_shard_size_and_offset(lengths[axis], shard_count, rank)
            starts[axis] += offset
    rows = tuple(slice(start, start + length) for start, length in zip(starts[:-1], lengths[:-1], strict=True))
    return _LocalShard(logits.to_local(), rows, first_column=starts[-1])


class _ShardGradient(torch.autograd.Function):
    """Attaches a gradient to computed scores. A shard's gradient needs only each row's normalizer from other ranks."""

    @staticmethod
    @override
    def forward(
        ctx: Any, logits: Tensor, shard: _LocalShard, ids: Tensor | None, scored: Tensor, scores: RowScores
    ) -> Tensor:
        ctx.rows = shard.rows
        columns = None if ids is None else ids - shard.first_column
        ctx.save_for_backward(logits, columns, scored, scores.nll, scores.logit_offset, scores.log_sum)
        return scores.nll.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    @override
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, columns, *row_tensors = ctx.saved_tensors
        scored, value, logit_offset, log_sum, grad_output = (
            tensor[ctx.rows].unsqueeze(-1) for tensor in (*row_tensors, grad_output)
        )
        log_probs = (logits.to(reference.get_result_dtype(logits)) - logit_offset).sub_(log_sum)
        if columns is None:
            gradient = log_probs.exp().mul_(log_probs.clamp_(min=-1e30).add_(value)).neg_()
        else:
            is_target = columns[ctx.rows].unsqueeze(-1) == torch.arange(logits.shape[-1], device=logits.device)
            gradient = log_probs.exp_().sub_(is_target.to(log_probs.dtype))
        gradient.mul_(grad_output).masked_fill_(~scored, 0.0)
        return gradient.to(logits.dtype), None, None, None, None


def score_slice(
    logits: Tensor, first_column: int, ids: Tensor, scored: Tensor, logit_metrics: tuple[str, ...]
) -> Tensor:
    """Reduce [..., columns] to [..., statistics] for `merge_slices`. `ids` index the whole vocabulary."""
    if not logits.numel():  # a rank may hold no column, or no row
        logits = logits.new_full((*logits.shape[:-1], 1), -torch.inf)
        first_column = -1
    column = ids - first_column
    has_target = (column >= 0) & (column < logits.shape[-1]) & (first_column >= 0)
    column = column * has_target  # column 0 is a placeholder where the target is in another slice
    scores = dispatch.score_traced_rows(logits, column, scored, logit_metrics, needs_normalizer=True)

    target_logits = logits.gather(-1, column.unsqueeze(-1)).squeeze(-1)
    statistics = [has_target, target_logits, scores.nll, *scores.normalizer]
    if scores.entropy is not None:
        statistics.append(scores.entropy)
    if scores.correct is not None:
        statistics += [scores.correct, logits.amax(-1)]
    return torch.stack([tensor.to(reference.get_result_dtype(logits)) for tensor in statistics], dim=-1)


def merge_slices(slices: Tensor, scored: Tensor, logit_metrics: tuple[str, ...]) -> RowScores:
    """Combine `slices` of shape [slices, ..., statistics], ordered by column, into the scores of whole rows."""
    has_target, target_logits, slice_nll, logit_offset, log_sum, *optional = slices.unbind(-1)  # each [slices, ...]
    has_target = has_target != 0
    is_empty = logit_offset == -torch.inf  # every logit of the slice is masked

    def select_target_slice(values: Tensor) -> Tensor:
        return values.where(has_target, 0.0).sum(0)

    # Each slice's log-mass is taken relative to a logit, because adding its two terms first would lose precision.
    target_logit = select_target_slice(target_logits)
    log_mass = ((logit_offset - target_logit) + log_sum).masked_fill(is_empty | has_target, -torch.inf)
    nll = torch.logaddexp(select_target_slice(slice_nll), log_mass.logsumexp(0))
    nll = nll.masked_fill(target_logit == -torch.inf, torch.inf)

    max_offset = logit_offset.amax(0)
    log_mass = ((logit_offset - max_offset) + log_sum).masked_fill(is_empty, -torch.inf)
    row_log_sum = log_mass.logsumexp(0)
    entropy = correct = None
    if "entropy" in logit_metrics:
        log_fraction = log_mass - row_log_sum
        terms = log_fraction.exp() * (optional[0] - log_fraction)
        entropy = terms.masked_fill(is_empty, 0.0).sum(0).where(scored, 0.0)
    if "accuracy" in logit_metrics:
        slice_correct, slice_max = optional[-2:]
        precedes_target = has_target.cumsum(0) == 0  # of several largest logits, `argmax` takes the first
        outranks_target = (slice_max > target_logit) | ((slice_max == target_logit) & precedes_target)
        correct = select_target_slice(slice_correct) * ~outranks_target.any(0)
    return RowScores(nll.where(scored, 0.0), correct, entropy, logit_offset=max_offset, log_sum=row_log_sum)
