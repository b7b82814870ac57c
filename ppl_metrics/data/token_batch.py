"""`TokenBatch`, the common output of all loss sources and the input of aggregation."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppl_metrics.data.samplers import SamplerInfo
from ppl_metrics.scoring.token_losses import HostLosses
from ppl_metrics.utilities.exceptions import Diagnostic
from ppl_metrics.utilities.transfer import HostCopy

FloatArray = NDArray[np.floating]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
Label = str | int | None
Side = Literal["left", "right"]

MASKED_PADDING = "padding"  # the code of the diagnostic for scored padding that a mask identifies
FUSED_PADDING_MESSAGE = (
    "A fused loss scored padding for the first time, and that padding cannot be removed from its reduced value. "
    "Set the padding labels to -100."
)


class TargetLayout(NamedTuple):
    """The layout of the tensor that one sub-batch's targets came from."""

    row_count: int
    shape: tuple[int, ...] = ()  # empty if the targets came from several tensors
    sample_axis: int = 0


class ModelInputs(NamedTuple):
    """The input ids of one sub-batch."""

    rows: IntArray  # [rows, columns]
    attention_mask: BoolArray  # [rows, columns], False for padding
    shift: int | None  # the offset from a target's `element` to its index in `rows`; None if it is not an input
    pad_ids: list[int]  # the ids that are treated as padding at either end of a row


@dataclass
class TokenPositions:
    """The location of each token in the batch. A sequence is a row or, in a packed row, a document."""

    sequence: IntArray  # [tokens], the sequence index, consecutive across sub-batches
    position: IntArray  # [tokens], 1 for the first prediction of a sequence
    flat_index: IntArray  # [tokens], the flat index into the target's source tensor, with the batch axis first
    start: IntArray  # [tokens], the element at which the token's sequence starts
    sub_batch: IntArray  # [sequences], the index of the sequence's sub-batch
    row: IntArray  # [sequences], the row index within that sub-batch
    layouts: list[TargetLayout]  # [sub_batches]
    is_traced: bool  # the targets were traced back to tensors of the input batch
    is_in_order: bool  # no reordering of the batch's rows was detected
    inputs: list[ModelInputs | None] = field(default_factory=list)  # [sub_batches]

    def select_tokens(self, keep: BoolArray) -> "TokenPositions":
        return replace(
            self,
            sequence=self.sequence[keep],
            position=self.position[keep],
            flat_index=self.flat_index[keep],
            start=self.start[keep],
        )


class TargetRows(NamedTuple):
    """The counted targets that come from one tensor, in row order, for the detection of unmasked padding."""

    ids: IntArray  # [targets]
    token_indices: IntArray | None  # [targets], the indices in the `TokenBatch`; None if they are 0, 1, 2, ...
    starts: IntArray  # [rows], the index of each row's first target; rows without targets are omitted
    ends: IntArray  # [rows], exclusive
    previous_ids: IntArray  # [rows], the input from which the first target is predicted, or -1 if it is unknown
    is_full: BoolArray  # [rows], the targets extend to the last two columns
    width: int
    is_shifted: bool  # each target is predicted from the ids before it in its row
    get_other_ids: Callable[[], list[IntArray]]  # returns the batch's id tensors of the same shape, as [rows, columns]


class TokenLabels(NamedTuple):
    """One label per token, such as its group."""

    names: list[Label]
    codes: IntArray  # [tokens], each an index into `names`

    def select_tokens(self, keep: BoolArray) -> "TokenLabels":
        return TokenLabels(self.names, self.codes[keep])


@dataclass
class TokenBatch:
    """The tokens of one batch. If only their total negative log-likelihood is known, `nll` has shape [1]."""

    nll: FloatArray  # [tokens], in nats
    token_count: int
    ids: IntArray | None = None
    correct: FloatArray | None = None  # 1 where the target was the top-1 prediction
    entropy: FloatArray | None = None  # in nats
    num_classes: int | None = None  # None if the user selected the losses explicitly
    token_positions: TokenPositions | None = None
    groups: TokenLabels | None = None
    sample_ids: TokenLabels | None = None
    sampler_infos: list[SamplerInfo] = field(default_factory=list)  # [sub_batches]
    diagnostics: list[Diagnostic] = field(default_factory=list)
    has_mean_only: bool = False  # `nll` holds the mean of a fused loss at every token
    target_rows: list[TargetRows] = field(default_factory=list)  # empty if unmasked padding is not to be detected
    masked_padding: list[tuple[Side, int]] = field(default_factory=list)  # scored ids that a mask proved to be padding
    source_indices: IntArray | None = None  # [tokens], indices from before `select_tokens`, if a caller needs them

    def select_tokens(self, keep: BoolArray) -> "TokenBatch":
        nll = self.nll[keep]
        if len(nll) == len(self.nll):
            return self
        batch = TokenBatch(**vars(self))  # `replace` takes several times as long
        batch.nll, batch.token_count, batch.target_rows = nll, len(nll), []
        for name in ("ids", "correct", "entropy", "source_indices"):
            if (column := getattr(self, name)) is not None:
                setattr(batch, name, column[keep])
        if self.token_positions is not None:
            batch.token_positions = self.token_positions.select_tokens(keep)
        if self.groups is not None:
            batch.groups = self.groups.select_tokens(keep)
        if self.sample_ids is not None:
            batch.sample_ids = self.sample_ids.select_tokens(keep)
        return batch


class PendingBatch(NamedTuple):
    """A batch being copied to the host. Once `copy` is ready, `read` returns its tokens, or None if it was skipped."""

    copy: HostCopy
    read: Callable[[], TokenBatch | None]
    affects_later_steps: bool = False  # reading it may change how the next steps are scored
    is_deferred: bool = False  # it owns all its tensors, and no later step depends on reading it


def make_token_batch(losses: HostLosses) -> tuple[TokenBatch, BoolArray]:
    """Return a batch with one token per position, and the mask of the scored positions."""
    batch = TokenBatch(
        nll=np.maximum(losses.nll.ravel().astype(np.float64), 0.0),  # rounding can make a zero loss negative
        token_count=losses.nll.size,
        ids=None if losses.ids is None else losses.ids.flatten(),
        correct=None if losses.correct is None else losses.correct.ravel().astype(np.float64),
        entropy=None if losses.entropy is None else losses.entropy.ravel().astype(np.float64),
    )
    return batch, losses.scored.ravel()


def make_summed_batch(nll: float, count: int) -> TokenBatch:
    return TokenBatch(nll=np.array([max(nll, 0.0)]), token_count=count)
