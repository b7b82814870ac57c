"""The Triton kernels, with the arguments and the single-pass formula of cpu.py.

A program handles a tile of [block_rows, block_size] logits at a time: one row of a large vocabulary, or several rows
of a small one. Per-row values have the shape [block_rows, 1].
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ppl_metrics.scoring.reference import RowScores
from ppl_metrics.utilities.checks import TokenSelection

TILE_NUMEL = 4096
WARP_COUNT = 8
MULTI_SUM_WARP_COUNT = 16  # each further sum takes a register per logit, so a thread must hold fewer logits
SUM_BLOCK_SIZE = 8192
MAX_CANCELLATION = tl.constexpr(12)  # as in cpu.py, which is not imported because that would load Numba
LOG2_E = tl.constexpr(math.log2(math.e))
# Triton would compile again whenever one of these became 1 or a multiple of 16.
SIZES = ["row_count", "inner_size", "vocab_size", "outer_stride", "inner_stride", "target_outer", "target_inner"]


def reduce_rows(logits: Tensor, target: Tensor | None, scored: Tensor, logit_metrics: tuple[str, ...]) -> RowScores:
    is_soft = target is not None and target.is_floating_point()
    is_requested = (target is not None, "accuracy" in logit_metrics, "entropy" in logit_metrics, is_soft, True, True)
    outputs = [logits.new_empty(scored.shape, dtype=torch.float32) if flag else None for flag in is_requested]
    num_warps = MULTI_SUM_WARP_COUNT if logit_metrics or is_soft else WARP_COUNT
    soft_target, ids = (target, None) if is_soft else (None, target)
    _launch_rows(reduce_tile, logits, soft_target, ids, scored, None, None, False, None, *outputs, num_warps=num_warps)
    scores = RowScores._make(outputs)
    return scores._replace(nll=scores.entropy) if target is None else scores  # type: ignore[arg-type]


def sum_nll(logits: Tensor, selection: TokenSelection) -> Tensor:
    return sum_rows(logits, selection, needs_normalizer=False)[0]


def sum_rows(logits: Tensor, selection: TokenSelection, needs_normalizer: bool) -> tuple[Tensor, RowScores, Tensor]:
    """Select, validate, score and sum the rows of [sequences, time, vocab_size] logits in two launches.

    Returns:
        The four float64 totals of `autograd.sum_token_nll`, the row scores, and each row's status: its target id if it
        is scored, -1 if it is not, and -2 if its id or a mask value is invalid.
    """
    ids, mask, attention_mask, ignore_index, shift = selection
    mask, attention_mask = (None if value is None else value.contiguous() for value in (mask, attention_mask))
    nll, logit_offset, log_sum = (
        logits.new_empty(ids.shape, dtype=torch.float32) if flag else None
        for flag in (True, needs_normalizer, needs_normalizer)
    )
    scores = RowScores._make((nll, None, None, None, logit_offset, log_sum))
    status = logits.new_empty(ids.shape, dtype=torch.int32)
    totals = logits.new_empty(4, dtype=torch.float64)
    _launch_rows(reduce_tile, logits, None, ids, mask, attention_mask, ignore_index, shift, status, *scores)
    _launch(sum_scores, 1, nll, status, totals, status.numel(), SUM_BLOCK_SIZE, num_warps=32)
    return totals, scores, status


def compute_gradient(logits: Tensor, distributions: Tensor | None, scored: Tensor, coefficients: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape)
    _launch_rows(write_gradient_tile, logits, distributions, None, scored, coefficients, out)
    return out


@functools.cache
def get_tile_shape(vocab_size: int) -> tuple[int, int]:
    """Return `block_rows` and `block_size`, so that a row of a small vocabulary wastes few lanes."""
    block_size = min(TILE_NUMEL, max(16, triton.next_power_of_2(vocab_size // 8 * 8)))
    return TILE_NUMEL // block_size, block_size


def _launch_rows(
    kernel: Any, logits: Tensor, soft_target: Tensor | None, ids: Tensor | None, *others: object, num_warps: int = 0
) -> None:
    outer_size, inner_size, vocab_size = logits.shape
    outer_stride, inner_stride, _ = logits.stride()
    target_strides = (inner_size, 1) if ids is None or ids.is_contiguous() else ids.stride()
    if soft_target is not None:
        target_strides = soft_target.stride()[:2]
    row_count = outer_size * inner_size
    sizes = (row_count, inner_size, vocab_size, outer_stride, inner_stride, *target_strides)
    is_aligned = (vocab_size | outer_stride | inner_stride) % 8 == 0
    block_rows, block_size = get_tile_shape(vocab_size)
    arguments = (logits, soft_target, ids, *others, *sizes, is_aligned, block_rows, block_size)
    _launch(kernel, -(-row_count // block_rows), *arguments, num_warps=num_warps or WARP_COUNT)


def _launch(kernel: Any, program_count: int, first: Any, *others: object, num_warps: int) -> None:
    # Triton launches on the current device. In its interpreter, the tensors are on the CPU and the index is -1.
    with torch.cuda.device(first.get_device()):
        kernel[(program_count,)](first, *others, num_warps=num_warps, enable_fp_fusion=True)


@triton.jit
def _locate_rows(row_count, inner_size, outer_stride, inner_stride, target_outer, target_inner, is_aligned, block_rows):
    """Return the program's row indices, which of them exist, and their offsets in the logits and in the target."""
    rows = tl.program_id(0) * block_rows + tl.arange(0, block_rows)[:, None]
    outer = (rows // inner_size).to(tl.int64)
    inner = (rows % inner_size).to(tl.int64)
    row_start = outer * outer_stride + inner * inner_stride
    if is_aligned:  # changes no value, and lets the compiler prove the alignment
        row_start = row_start // 8 * 8
    return rows.to(tl.int64), rows < row_count, row_start, outer * target_outer + inner * target_inner


@triton.jit
def _is_not_binary(values):
    return (values != 0) & (values != 1)


@triton.jit
def _accumulate(sums, values, probabilities, lanes, target_lane, logit_offset):
    """Add one tile to `sums`, which `simd.SUMS` defines. The compiler eliminates the sums that are unused."""
    other_sum, max_logit, weighted_sum, cross_sum, mass, min_probability, is_outranked = sums
    values = values.to(tl.float32)
    diffs = values - logit_offset
    weights = tl.exp2(diffs * LOG2_E)
    other_sum += tl.where(lanes == target_lane, 0.0, weights)
    weighted_sum += weights * tl.maximum(diffs, -128.0)
    # Of several largest logits, `argmax` takes the first.
    is_outranked |= (values > logit_offset) | ((values == logit_offset) & (lanes < target_lane))
    if probabilities is not None:
        probabilities = probabilities.to(tl.float32)
        cross_sum += tl.where(probabilities == 0, 0.0, probabilities * diffs)
        mass += probabilities
        min_probability = tl.minimum(min_probability, probabilities)
    max_logit = tl.where(values > max_logit, values, max_logit)
    return other_sum, max_logit, weighted_sum, cross_sum, mass, min_probability, is_outranked


@triton.jit
def _initialize_sums(block_rows: tl.constexpr, block_size: tl.constexpr):
    zeros = tl.zeros([block_rows, block_size], tl.float32)
    return zeros, zeros - float("inf"), zeros, zeros, zeros, zeros, zeros > 0


@triton.jit
def _reduce_lanes(sums, row_sums):
    """Reduce `sums` across lanes, and combine the result with `row_sums`."""
    return (
        row_sums[0] + tl.sum(sums[0], 1, keep_dims=True),
        tl.maximum(row_sums[1], tl.max(sums[1], 1, keep_dims=True)),
        row_sums[2] + tl.sum(sums[2], 1, keep_dims=True),
        row_sums[3] + tl.sum(sums[3], 1, keep_dims=True),
        row_sums[4] + tl.sum(sums[4], 1, keep_dims=True),
        tl.minimum(row_sums[5], tl.min(sums[5], 1, keep_dims=True)),
        row_sums[6] | (tl.max(sums[6].to(tl.int32), 1, keep_dims=True) > 0),
    )


@triton.jit
def _reduce(logits, row_start, soft_rows, active, vocab_size, target, logit_offset, is_aligned, block_size):
    """Return the sums of each active row. `soft_rows` points to its target distribution, or is None."""
    # The body of a row starts and ends at multiples of 8 elements, so that each load takes 16 bytes.
    body_start = (row_start + 7) // 8 * 8
    head_size = 0 if is_aligned else tl.minimum(body_start - row_start, vocab_size).to(tl.int32)
    body_size = tl.where(active, vocab_size - head_size, 0) // 8 * 8

    row_sums = _initialize_sums(active.shape[0], 1)
    if not is_aligned:  # up to 7 elements on either side of the body
        edge_lanes = tl.arange(0, 16)[None, :]
        columns = tl.where(edge_lanes < head_size, edge_lanes, edge_lanes + body_size)
        in_row = active & (columns < vocab_size)
        edge = tl.load(logits + row_start + columns, in_row, float("-inf"))
        edge_targets = None if soft_rows is None else tl.load(soft_rows + columns, in_row, 0.0)
        edge_sums = _initialize_sums(active.shape[0], 16)
        row_sums = _reduce_lanes(_accumulate(edge_sums, edge, edge_targets, columns, target, logit_offset), row_sums)

    lanes = tl.arange(0, block_size)[None, :]
    sums = _initialize_sums(active.shape[0], block_size)
    for start in range(0, vocab_size // 8 * 8, block_size):
        in_body = start + lanes < body_size
        values = tl.load(logits + body_start + start + lanes, in_body, float("-inf"))
        probabilities = None if soft_rows is None else tl.load(soft_rows + head_size + start + lanes, in_body, 0.0)
        sums = _accumulate(sums, values, probabilities, lanes, target - head_size - start, logit_offset)
    return _reduce_lanes(sums, row_sums)


@triton.jit
def _find_max(logit_rows, active, vocab_size, block_size):
    """Return each row's largest logit that is not NaN, and the first column that holds it."""
    lanes = tl.arange(0, block_size)[None, :]
    max_logit = tl.full(active.shape, float("-inf"), tl.float32)
    max_column = tl.zeros(active.shape, tl.int32)
    for start in range(0, vocab_size, block_size):
        values = tl.load(logit_rows + start + lanes, active & (start + lanes < vocab_size), float("-inf"))
        values = values.to(tl.float32)
        values = tl.where(values == values, values, float("-inf"))
        block_max, lane = tl.max(values, 1, return_indices=True)
        max_column = tl.where(block_max[:, None] > max_logit, start + lane[:, None], max_column)
        max_logit = tl.maximum(max_logit, block_max[:, None])
    return max_logit, max_column


@triton.jit(do_not_specialize=[*SIZES, "ignore_index"])
def reduce_tile(
    logits, soft_target, ids, mask, attention_mask, ignore_index, shift: tl.constexpr,
    status, nll, correct, entropy, mass, logit_offsets, log_sums,
    row_count, inner_size, vocab_size, outer_stride, inner_stride, target_outer, target_inner,
    is_aligned: tl.constexpr, block_rows: tl.constexpr, block_size: tl.constexpr,
):  # fmt: skip
    """Write the `RowScores` of `block_rows` rows. The optional inputs and outputs may be None."""
    rows, exists, row_start, target_start = _locate_rows(
        row_count, inner_size, outer_stride, inner_stride, target_outer, target_inner, is_aligned, block_rows
    )
    soft_rows = None if soft_target is None else soft_target + target_start

    # Under `shift`, a row is scored against the next position's target, and the last position has none.
    step = 1 if shift else 0
    active = exists
    if shift:
        active &= rows % inner_size < inner_size - 1
    is_invalid = rows < 0
    if mask is not None:
        is_invalid |= _is_not_binary(tl.load(mask + rows, exists, 0))
        active &= tl.load(mask + rows + step, active, 0) != 0
    if attention_mask is not None:
        is_attended = tl.load(attention_mask + rows, exists, 0)
        is_invalid |= _is_not_binary(is_attended)
        active &= (is_attended != 0) & (tl.load(attention_mask + rows + step, active, 0) != 0)
    target = tl.zeros(rows.shape, tl.int32)
    if ids is not None:
        target_id = tl.load(ids + target_start + step * target_inner, active, 0).to(tl.int64)
        if ignore_index is not None:
            active &= target_id != ignore_index
        target = tl.minimum(tl.maximum(target_id, 0), vocab_size - 1).to(tl.int32)
        is_invalid |= active & (target != target_id)
    if status is not None:
        tl.store(status + rows, tl.where(is_invalid, -2, tl.where(active, target, -1)), exists)

    target_logit = tl.load(logits + row_start + target, active, 0.0).to(tl.float32)
    logit_offset = target_logit
    sums = _reduce(logits, row_start, soft_rows, active, vocab_size, target, logit_offset, is_aligned, block_size)
    other_sum, max_logit, weighted_sum, cross_sum, target_mass, min_probability, is_outranked = sums

    max_diff = max_logit - logit_offset
    is_precise = (other_sum < 1e38) & (tl.abs(logit_offset) < float("inf"))
    if entropy is not None:
        is_precise &= max_diff <= (max_diff - weighted_sum / (1 + other_sum)) * MAX_CANCELLATION
    if soft_target is not None:
        is_precise &= max_diff <= (target_mass * max_diff - cross_sum) * MAX_CANCELLATION
    needs_max = active & ~is_precise
    if tl.max(needs_max.to(tl.int32)) > 0:
        row_max, max_column = _find_max(logits + row_start, needs_max, vocab_size, block_size // 4)
        logit_offset = tl.where(needs_max, row_max, logit_offset)
        column = tl.where(needs_max, max_column, target)
        sums = _reduce(logits, row_start, soft_rows, active, vocab_size, column, logit_offset, is_aligned, block_size)
        other_sum, weighted_sum, cross_sum = sums[0], sums[2], sums[3]
        other_sum = tl.where(tl.abs(logit_offset) < float("inf"), other_sum, float("nan"))

    # log1p, by its series where 1 + other_sum would lose precision
    series = other_sum * (1 - other_sum * (1 / 2 - other_sum * (1 / 3 - other_sum * (1 / 4 - other_sum / 5))))
    log_sum = tl.where(other_sum < 0.05, series, tl.log(1 + other_sum))
    if logit_offsets is not None:
        tl.store(logit_offsets + rows, logit_offset, exists)
        tl.store(log_sums + rows, log_sum, exists)
    if ids is not None:
        tl.store(nll + rows, logit_offset - target_logit + log_sum, exists)
    if soft_target is not None:
        tl.store(nll + rows, target_mass * log_sum - cross_sum, exists)
        tl.store(mass + rows, tl.where(min_probability < 0, float("nan"), target_mass), exists)
    if entropy is not None:
        tl.store(entropy + rows, log_sum - weighted_sum / (1 + other_sum), exists)
    if correct is not None:
        tl.store(correct + rows, (active & ~is_outranked).to(tl.float32), exists)


@triton.jit(do_not_specialize=["row_count"])
def sum_scores(nll, status, totals, row_count, block_size: tl.constexpr):
    """Write the four `totals`. One program adds in a fixed order, so the result is deterministic."""
    nll_sums = tl.zeros([block_size], tl.float64)
    counts = tl.zeros([block_size], tl.int32)
    min_status = tl.zeros([block_size], tl.int32)
    for start in range(0, row_count, block_size):
        rows = start + tl.arange(0, block_size)
        row_status = tl.load(status + rows, rows < row_count, -1)
        nll_sums += tl.load(nll + rows, rows < row_count, 0.0).to(tl.float64)
        counts += (row_status >= 0).to(tl.int32)
        min_status = tl.minimum(min_status, row_status)

    is_valid = tl.min(min_status) > -2
    nll_sum = tl.where(is_valid, tl.sum(nll_sums), 0.0)
    count = tl.where(is_valid, tl.sum(counts), 0).to(tl.float64)
    tl.store(totals, nll_sum)
    tl.store(totals + 1, count)
    tl.store(totals + 2, 1 - is_valid.to(tl.float64))
    tl.store(totals + 3, nll_sum / count)


@triton.jit(do_not_specialize=SIZES)
def write_gradient_tile(
    logits, soft_target, ids, scored, coefficients, out,
    row_count, inner_size, vocab_size, outer_stride, inner_stride, target_outer, target_inner,
    is_aligned: tl.constexpr, block_rows: tl.constexpr, block_size: tl.constexpr,
):  # fmt: skip
    """Write p * (a + b * log p) + c * soft_target, where p is the row's softmax."""
    rows, exists, row_start, target_start = _locate_rows(
        row_count, inner_size, outer_stride, inner_stride, target_outer, target_inner, is_aligned, block_rows
    )
    if is_aligned:
        vocab_size = vocab_size // 8 * 8
    active = tl.load(scored + rows, exists, 0) != 0
    logit_offset = tl.load(coefficients + 5 * rows, exists)
    log_sum = tl.load(coefficients + 5 * rows + 1, exists)
    a = tl.load(coefficients + 5 * rows + 2, exists)
    b = tl.load(coefficients + 5 * rows + 3, exists)
    c = tl.load(coefficients + 5 * rows + 4, exists)

    for start in range(0, vocab_size, block_size):
        columns = start + tl.arange(0, block_size)[None, :]
        in_row = exists & (columns < vocab_size)
        log_probs = tl.load(logits + row_start + columns, in_row & active, 0.0).to(tl.float32) - logit_offset - log_sum
        values = tl.exp2(log_probs * LOG2_E) * (a + b * tl.maximum(log_probs, -128.0))
        if soft_target is not None:
            values += c * tl.load(soft_target + target_start + columns, in_row & active, 0.0).to(tl.float32)
        tl.store(out + rows * vocab_size + columns, tl.where(active, values, 0.0), in_row)
