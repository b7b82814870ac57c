"""Scores hidden states through a linear head, one tile of logits at a time.

On a CPU, a tile has up to 2,048 tokens and a slice of the vocabulary, which keeps each matrix product square enough to
run at full speed in little memory. On an accelerator, launches cost more than memory. There a tile spans the whole
vocabulary if it can, so that it takes one matrix product and one kernel, with no slices to merge.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ppl_metrics.scoring import dispatch, sharded
from ppl_metrics.scoring.reference import RowScores, get_result_dtype
from ppl_metrics.utilities import checks

TILE_TOKENS = 2048
TILE_BYTES = 48 << 20
ACCELERATOR_TILE_TOKENS = 8192
ACCELERATOR_TILE_BYTES = 256 << 20
MIN_FULL_TILE_TOKENS = 512  # with fewer, reading the weight would take longer than multiplying by it


class LinearHead(NamedTuple):
    """The map from hidden states to logits: `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`."""

    weight: Tensor | None  # [vocabulary, features], or None if the hidden states are logits already
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float = 0.0  # 0 disables it

    def gather_shards(self) -> "LinearHead":
        """Replace DTensor parameters with full tensors. Every rank of their mesh must make the call."""
        if self.weight is None or not checks.is_dtensor(self.weight):
            return self
        bias = None if self.bias is None else checks.as_tensor("bias", self.bias)
        return LinearHead(checks.as_tensor("weight", self.weight), bias, self.scale, self.softcap)


class Tile(NamedTuple):
    """A block of logits, in a buffer that the next tile overwrites."""

    logits: Tensor  # [rows, columns]
    rows: Tensor | slice  # their indices among the flattened tokens
    first_column: int
    is_last_slice: bool


class TileScorer:
    """Accumulates the scores of one set of targets over a sequence of tiles."""

    def __init__(self, ids: Tensor, scored: Tensor, logit_metrics: tuple[str, ...], dtype: torch.dtype) -> None:
        self._ids = ids.flatten()
        self._scored = scored.flatten()
        self._logit_metrics = logit_metrics
        self._slices: list[Tensor] = []
        self._shape = ids.shape
        self._dtype = torch.promote_types(dtype, torch.float32)
        self._chunks: list[tuple[Tensor | slice, RowScores]] = []

    def add(self, tile: Tile) -> None:
        ids = self._ids[tile.rows]
        scored = self._scored[tile.rows]
        if tile.is_last_slice and tile.first_column == 0:
            scores = dispatch.score_traced_rows(tile.logits, ids, scored, self._logit_metrics, needs_normalizer=True)
            self._chunks.append((tile.rows, scores))
            return
        self._slices.append(sharded.score_slice(tile.logits, tile.first_column, ids, scored, self._logit_metrics))
        if tile.is_last_slice:
            self._chunks.append(
                (tile.rows, sharded.merge_slices(torch.stack(self._slices), scored, self._logit_metrics))
            )
            self._slices = []

    def get_scores(self) -> RowScores:
        requested = {
            "nll": True,
            "correct": "accuracy" in self._logit_metrics,
            "entropy": "entropy" in self._logit_metrics,
        }
        names = [name for name, is_requested in requested.items() if is_requested] + ["logit_offset", "log_sum"]
        return RowScores(**{name: self._concatenate(name).view(self._shape) for name in names})

    def _concatenate(self, name: str) -> Tensor:
        if self._chunks and not self._ids.is_cpu:  # the chunks are consecutive, and cover all rows
            return torch.cat([getattr(scores, name) for _, scores in self._chunks])
        values = self._ids.new_zeros(self._ids.shape, dtype=self._dtype)
        for rows, scores in self._chunks:
            values[rows] = getattr(scores, name)
        return values


def linear_token_nll(hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, scored: Tensor) -> Tensor:
    """Return `token_nll(F.linear(hidden, weight, bias), ids, scored)`, with logits in the dtype of `F.linear`."""
    if has_torch_function((hidden,)):
        nll: Tensor = handle_torch_function(linear_token_nll, (hidden,), hidden, weight, bias, ids, scored)
        return nll
    return score_linear_head(hidden, LinearHead(weight, bias), ids, scored).nll


def score_linear_head(
    hidden: Tensor, head: LinearHead, ids: Tensor, scored: Tensor, logit_metrics: tuple[str, ...] = ()
) -> RowScores:
    """Score without a gradient. `hidden` is [..., hidden_size], and `ids` and `scored` are [...].

    As in `F.linear_cross_entropy`, a weight of [vocabulary, *axes, hidden_size] takes `ids` of [..., *axes].
    """
    head = head.gather_shards()
    dtype = get_logits_dtype(hidden, head)
    if not torch.compiler.is_compiling():
        return _score_head(hidden, head, ids, scored, logit_metrics, dtype)
    assert head.weight is not None
    assert (head.scale, head.softcap) == (1, 0)  # only loss modules have these, and compiled code shows no module
    bias = None if head.bias is None else head.bias.detach()
    arguments = hidden.detach(), head.weight.detach(), bias, ids, scored, " ".join(logit_metrics), dtype
    nll, correct, entropy = _score_head_op(*arguments)
    return RowScores(
        nll, correct if "accuracy" in logit_metrics else None, entropy if "entropy" in logit_metrics else None
    )


def get_logits_dtype(hidden: Tensor, head: LinearHead) -> torch.dtype:
    if head.weight is None:
        return hidden.dtype
    dtype = torch.promote_types(hidden.dtype, head.weight.dtype)
    device = hidden.device.type
    if dtype != torch.float64 and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return dtype


def iterate_tiles(hidden: Tensor, head: LinearHead, row_mask: Tensor, dtype: torch.dtype) -> Iterator[Tile]:
    """Yield the logits of the rows in `row_mask` or, on an accelerator, of all rows."""
    hidden = hidden.detach().unsqueeze(0)  # so that a single position has an index too
    vocab_size = hidden.shape[-1] if head.weight is None else len(head.weight)
    tile_rows, tile_columns = _get_tile_shape(hidden, head, dtype)
    buffer = hidden.new_empty(0 if head.weight is None else tile_rows * _pad_columns(tile_columns), dtype=dtype)
    is_transformed = head.scale != 1 or head.softcap != 0
    upcast_buffer = buffer
    if is_transformed and (head.weight is None or dtype != get_result_dtype(buffer)):
        upcast_buffer = buffer.new_empty(tile_rows * tile_columns, dtype=get_result_dtype(buffer))

    row_chunks: Sequence[Tensor | slice]
    if row_mask.is_cpu:
        row_chunks = row_mask.flatten().nonzero()[:, 0].split(tile_rows) if row_mask.any() else ()
    else:  # `nonzero` would synchronize
        row_count = row_mask.numel()
        row_chunks = [slice(start, min(start + tile_rows, row_count)) for start in range(0, row_count, tile_rows)]
    for rows in row_chunks:
        hidden_rows = _take_rows(hidden, rows).to(dtype)
        for first_column in range(0, vocab_size, tile_columns):
            logits = _compute_logits(hidden_rows, head, slice(first_column, first_column + tile_columns), buffer)
            if is_transformed:
                logits = _apply_scale_and_softcap(logits, head, upcast_buffer)
            yield Tile(logits, rows, first_column, is_last_slice=first_column + tile_columns >= vocab_size)


def _score_head(
    hidden: Tensor, head: LinearHead, ids: Tensor, scored: Tensor, logit_metrics: tuple[str, ...], dtype: torch.dtype
) -> RowScores:
    if head.weight is not None and head.weight.ndim > 2:  # each index of the last extra axis is a separate head
        heads = [
            head._replace(weight=weight, bias=None if head.bias is None else head.bias[..., index])
            for index, weight in enumerate(head.weight.detach().unbind(-2))
        ]
        head_scores = [
            _score_head(hidden, sub_head, ids[..., index], scored[..., index], logit_metrics, dtype)
            for index, sub_head in enumerate(heads)
        ]
        fields = zip(*head_scores, strict=True)
        return RowScores._make(None if field[0] is None else torch.stack(field, -1) for field in fields)
    scorer = TileScorer(ids, scored, logit_metrics, dtype)
    for tile in iterate_tiles(hidden, head, scored, dtype):
        scorer.add(tile)
    return scorer.get_scores()


def _get_tile_shape(hidden: Tensor, head: LinearHead, dtype: torch.dtype) -> tuple[int, int]:
    hidden_size = hidden.shape[-1]
    max_rows, max_bytes = (
        (TILE_TOKENS, TILE_BYTES) if hidden.is_cpu else (ACCELERATOR_TILE_TOKENS, ACCELERATOR_TILE_BYTES)
    )
    tile_rows = max(1, min(max_rows, hidden.shape[:-1].numel(), max_bytes // 2 // (4 * hidden_size + 1)))
    if head.weight is None:
        return tile_rows, hidden_size

    vocab_size = len(head.weight)
    needs_upcast = head.scale != 1 or head.softcap != 0
    logit_bytes = max(dtype.itemsize, 4) if hidden.is_cpu else dtype.itemsize + 4 * needs_upcast
    full_rows = max_bytes // logit_bytes // _pad_columns(vocab_size) // 128 * 128
    if not hidden.is_cpu and head.weight.dtype == dtype and full_rows >= MIN_FULL_TILE_TOKENS:
        return min(tile_rows, full_rows), vocab_size
    # Under autocast, each slice of the weight is cast separately, and that copy counts toward the tile.
    cast_rows = hidden_size if head.weight.dtype != dtype else 0
    tile_columns = max_bytes // logit_bytes // (tile_rows + cast_rows)
    return tile_rows, max(1, min(vocab_size, tile_columns // 64 * 64 or tile_columns))


def _pad_columns(column_count: int) -> int:
    """Return a row stride that is a multiple of 16 bytes, which cuBLAS needs for its fastest kernels."""
    return -(-column_count // 8) * 8


def _take_rows(hidden: Tensor, rows: Tensor | slice) -> Tensor:
    """Return `hidden.flatten(0, -2)[rows]`, without the copy that flattening a sliced tensor makes."""
    if hidden.is_contiguous():
        return hidden.flatten(0, -2)[rows]
    if isinstance(rows, slice):
        rows = torch.arange(rows.start, rows.stop, device=hidden.device)
    index: list[Tensor] = []
    for length in reversed(hidden.shape[:-1]):
        index.insert(0, rows % length)
        rows = rows // length
    return hidden[tuple(index)]


def _compute_logits(hidden_rows: Tensor, head: LinearHead, columns: slice, buffer: Tensor) -> Tensor:
    if head.weight is None:
        return hidden_rows
    weight = head.weight.detach()[columns].to(buffer.dtype)
    row_stride = len(weight) if buffer.is_cpu else _pad_columns(len(weight))
    logits = buffer.as_strided((len(hidden_rows), len(weight)), (row_stride, 1))
    if head.bias is None:
        return torch.mm(hidden_rows, weight.T, out=logits)
    return torch.addmm(head.bias.detach()[columns].to(buffer.dtype), hidden_rows, weight.T, out=logits)


def _apply_scale_and_softcap(logits: Tensor, head: LinearHead, buffer: Tensor) -> Tensor:
    """Apply both in at least 32 bits, as the fused kernels do."""
    upcast = buffer[: logits.numel()].view(logits.shape).copy_(logits)
    if not head.softcap:
        return upcast.mul_(head.scale)
    return upcast.mul_(head.scale / head.softcap).tanh_().mul_(head.softcap)


@torch.library.custom_op("ppl_metrics::linear_token_nll", mutates_args=())
def _score_head_op(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    scored: Tensor,
    logit_metrics: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Score as one opaque node for torch.compile. An output that is not requested is a copy of `nll`."""
    scores = _score_head(hidden, LinearHead(weight, bias), ids, scored, tuple(logit_metrics.split()), dtype)
    correct = scores.nll.clone() if scores.correct is None else scores.correct
    entropy = scores.nll.clone() if scores.entropy is None else scores.entropy
    return scores.nll, correct, entropy


@_score_head_op.register_fake
def _infer_op_outputs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    scored: Tensor,
    logit_metrics: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    nll = hidden.new_empty(ids.shape, dtype=torch.promote_types(dtype, torch.float32))
    return nll, torch.empty_like(nll), torch.empty_like(nll)
