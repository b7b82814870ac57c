"""Locate the counted targets of a step in its batch, and exclude those that are padding."""

from dataclasses import dataclass, field

from ppl_metrics.aggregation.padding_detection import MIN_ROWS, has_edge_run
from ppl_metrics.analysis.padding import SCORED_PADDING, MaskDetector, Padding
from ppl_metrics.analysis.positions import MIN_ROW_LENGTH, TokenLocator
from ppl_metrics.analysis.provenance import Provenance, ProvenanceResolver
from ppl_metrics.analysis.target_rows import TargetSource
from ppl_metrics.data.token_batch import FUSED_PADDING_MESSAGE, BoolArray, TargetRows, TokenBatch
from ppl_metrics.tracing.graph import Node
from ppl_metrics.utilities.exceptions import UnsupportedStepError

WARMUP_STEPS = 16
TOKEN_LOSS_STEPS = 64  # the number of steps for which a fused loss is rescored after a row that may be padded


@dataclass
class PaddingHistory:
    """What the earlier steps of one dataloader have shown about its padding."""

    step_count: int = 0
    scores_padding: bool = False
    detector: MaskDetector = field(default_factory=MaskDetector)
    unmarked_row_count: int = 0  # the initial rows in which neither a mask nor the labels mark any padding
    last_edge_run_step: int | None = None

    @property
    def may_score_padding(self) -> bool:
        """Whether the loss has scored padding, or may yet. If so, the mean of a fused loss is insufficient."""
        has_recent_run = self.last_edge_run_step is not None and (
            self.step_count - self.last_edge_run_step < TOKEN_LOSS_STEPS
        )
        is_warming_up = self.step_count <= WARMUP_STEPS and self.detector.has_all_ones_mask
        return self.scores_padding or has_recent_run or is_warming_up or 0 < self.unmarked_row_count < MIN_ROWS

    @property
    def can_skip_padding_check(self) -> bool:
        """Whether a batch whose labels mark its padding needs no further check, because earlier ones had no other."""
        return self.step_count > WARMUP_STEPS and not self.may_score_padding

    def add_rows(self, rows: TargetRows, has_mean_only: bool) -> None:
        if (has_mean_only or self.unmarked_row_count < MIN_ROWS or self.may_score_padding) and has_edge_run(rows):
            self.last_edge_run_step = self.step_count
        if self.unmarked_row_count < MIN_ROWS:
            self.unmarked_row_count += len(rows.starts) if rows.is_full.all() else MIN_ROWS


@dataclass
class TokenSelector:
    """Selects the tokens of one step."""

    history: PaddingHistory
    resolver: ProvenanceResolver
    reorders_rows: bool
    needs_positions: bool
    detects_padding: bool  # whether to describe the rows for the detection of unmasked padding

    def create_locator(self, provenances: list[Provenance], counted: BoolArray) -> TokenLocator:
        return TokenLocator(provenances, counted, self.resolver, self.history.detector)

    def select_sliced_tokens(
        self, batch: TokenBatch, counted: BoolArray, targets: list[Node], is_explicit: bool
    ) -> TokenBatch | None:
        """Select the tokens without a replay, or return None if they need a `TokenLocator`.

        They need none if no option needs positions, and they are a slice of labels from which no mask excludes any.
        """
        origin = self.resolver.find_sliced_origin(targets[0]) if len(targets) == 1 else None
        if origin is None or self.needs_positions:
            return None
        padding = self.history.detector.find_padding(origin, self.resolver)
        if padding is not None and (padding.is_excluded is not None or padding.follows_padding is not None):
            return None
        selected = batch.select_tokens(counted)
        has_interior = origin.size >= MIN_ROW_LENGTH * origin.row_count
        if batch.ids is None or not (has_interior and self._may_be_unmasked(selected, padding, is_explicit)):
            return selected

        assert selected.ids is not None
        source = TargetSource(origin, self.resolver.sub_batches[origin.sub_batch or 0])
        if selected is not batch and self.history.can_skip_padding_check and source.marks_padding():
            return selected
        rows = source.match_slice(batch.ids, counted, selected.ids)
        if rows is None:
            return None
        self._add_rows(selected, rows)
        return selected

    def exclude_padding(self, batch: TokenBatch, counted: BoolArray, locator: TokenLocator) -> BoolArray:
        """Return `counted` without the tokens that a mask marks as padding."""
        if batch.ids is None:
            return counted
        is_padding = locator.compute_padding_mask(batch.ids) & counted
        if not is_padding.any():
            return counted
        self.history.scores_padding = True
        if batch.has_mean_only:
            raise UnsupportedStepError(FUSED_PADDING_MESSAGE)
        batch.diagnostics.append(SCORED_PADDING)
        if self.detects_padding:
            for padding in filter(None, locator.paddings.values()):
                batch.masked_padding += padding.find_pad_ids()
        return counted & ~is_padding

    def select_tokens(
        self, batch: TokenBatch, counted: BoolArray, locator: TokenLocator, is_explicit: bool
    ) -> TokenBatch:
        if self.needs_positions:
            batch.token_positions = locator.compute_positions(counted, self.reorders_rows)
        batch = batch.select_tokens(counted)
        origins = [
            origin for origin, padding in locator.paddings.items() if self._may_be_unmasked(batch, padding, is_explicit)
        ]
        for origin, grid, is_shifted in locator.iterate_token_grids(origins, counted):
            is_counted = grid >= 0
            indices = grid[is_counted]
            if batch.ids is not None and len(indices):
                source = TargetSource(origin, self.resolver.sub_batches[origin.sub_batch or 0])
                self._add_rows(batch, source.make_rows(batch.ids[indices], indices, is_counted, is_shifted))
        return batch

    def _may_be_unmasked(self, batch: TokenBatch, padding: Padding | None, is_explicit: bool) -> bool:
        """Return whether `batch` may contain padding that nothing marks. An explicit selection is final."""
        return self.detects_padding and padding is None and not is_explicit and batch.token_count > 0

    def _add_rows(self, batch: TokenBatch, rows: TargetRows) -> None:
        batch.target_rows.append(rows)
        self.history.add_rows(rows, batch.has_mean_only)
