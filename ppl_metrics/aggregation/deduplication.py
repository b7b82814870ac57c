"""Removal of duplicate samples and of replicated ranks from the totals.

The dataloader reports how many samples of a batch a distributed sampler duplicated. If the collate function preserves
the order, they are the last ones. Otherwise they are matched by digest against the originals in the ranks' first
batches. If the match is ambiguous, the batch is rejected. If duplicates may be in any batch, an evaluation is rejected
immediately. Otherwise they show only as a row count above the dataset size, which `diagnose_duplicates` reports.

Replicas are ranks that receive the same samples, as under tensor, sequence or context parallelism. Replicas that score
the same tokens are counted once. Replicas that score different tokens have sharded their rows, and are summed:

    rank        0    1    2    3
    inputs      A    A    B    B     two data-parallel groups
    scored      x    x    y    z
    counted     yes  no   yes  yes   ranks 2 and 3 hold shards of the same sequences

Replicas are detected from digests of the inputs and the scored tokens, without querying the parallelism strategy.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, override

import numpy as np

from ppl_metrics.aggregation.batch_totals import SequenceView
from ppl_metrics.aggregation.totals import Totals
from ppl_metrics.data.samplers import SamplerInfo
from ppl_metrics.data.token_batch import BoolArray, IntArray, TokenBatch, TokenPositions
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import (
    LOADER_KEYS,
    POOLED_KEYS,
    Diagnostic,
    UnsupportedStepError,
    format_option_name,
    make_option_diagnostic,
)

_SAMPLER_HINT = (
    "Use torch's `DistributedSampler` and `BatchSampler`, and give a dataloader wrapper the length of its dataloader; "
    "or make the sample count divide evenly among the ranks, for example with the sampler's `drop_last=True`."
)


class DuplicatesDiagnostic(Diagnostic):
    """An error about duplicates that are already in the sums, which invalidates the metrics of the epoch."""

    @property
    @override
    def is_error(self) -> bool:
        return True

    @override
    def to_error(self, *args: str, **kwargs: str) -> UnsupportedStepError:
        return Diagnostic(self.code, self.message).to_error(*args, **kwargs)

    @override
    def format_warning(self, key: str = "ppl", step_name: str = "the step", is_stage_dropped: bool = False) -> str:
        return f"The epoch metrics of {step_name}, such as `{key}`, will be omitted. {self.message}"


class ReplicaDigests(NamedTuple):
    """Running digests of a rank's inputs and of its scored tokens since the last sync."""

    inputs: bytes = b""
    scored: bytes = b""

    def add_batch(self, batch: TokenBatch, rank: int) -> "ReplicaDigests":
        return ReplicaDigests(
            inputs=_update_digest(self.inputs, _identify_inputs(batch, rank)),
            scored=_update_digest(self.scored, _identify_scored_tokens(batch)),
        )


class ReplicaRole(NamedTuple):
    """How one rank's totals enter the reduction."""

    is_counted: bool = True
    has_partial_rows: bool = False


def drop_duplicates_by_index(batch: TokenBatch, sub_batch_index: int) -> TokenBatch | None:
    """Return `batch` without the duplicates of one sub-batch, or None if their indices are unknown."""
    sampler_info = batch.sampler_infos[sub_batch_index]
    token_positions = batch.token_positions
    if sampler_info.is_all_duplicates and len(batch.sampler_infos) == 1:
        return batch.select_tokens(np.zeros(len(batch.nll), dtype=bool))
    if token_positions is None:
        return None
    if sampler_info.is_all_duplicates or not token_positions.layouts[sub_batch_index].row_count:
        return _drop_sequences(batch, token_positions.sub_batch == sub_batch_index)

    # Returned losses without ids cannot be traced, but the documented contract is one row per sample.
    is_in_order = token_positions.is_traced or (token_positions.is_in_order and batch.ids is None)
    sample_indices = _get_sample_indices(batch, sub_batch_index)
    preserves_order = sampler_info.collate_preserves_order and is_in_order
    if sample_indices is None or sampler_info.sample_count is None or not preserves_order:
        return None
    return _drop_sequences(batch, sample_indices >= sampler_info.sample_count - sampler_info.duplicate_count)


def check_duplicates_are_locatable(sampler_info: SamplerInfo) -> None:
    """Raise `UnsupportedStepError` if duplicates may be in any batch of the pass."""
    if sampler_info.scattered_duplicate_count:
        raise UnsupportedStepError(
            f"The sampler duplicates {sampler_info.scattered_duplicate_count} sample(s) to pad the ranks, and a custom "
            f"batch sampler, a dataloader wrapper or `in_order=False` makes it impossible to determine which batches "
            f"contain them. {_SAMPLER_HINT}"
        )


def drop_matched_duplicates(
    batch: TokenBatch, sub_batch_index: int, originals: Mapping[int | None, list[str]]
) -> TokenBatch:
    """Return `batch` without the samples that match `originals`, the digests of each sampler rank's first batch.

    Raises:
        UnsupportedStepError: If the matches do not identify the duplicates.
    """
    sampler_info = batch.sampler_infos[sub_batch_index]
    if sampler_info.has_unknown_duplicates:
        raise UnsupportedStepError(
            "The dataloader does not report its sample count, so the duplicates with which accelerate pads the last "
            "batches cannot be dropped. Define `__len__` on the dataset, or pass `dispatch_batches=True`."
        )
    sample_indices = _get_sample_indices(batch, sub_batch_index)
    if sample_indices is None:
        is_duplicate = _match_trailing_documents(batch, sub_batch_index, originals)
        if is_duplicate is not None:
            return _drop_sequences(batch, is_duplicate)
    else:
        own_ranks = [sampler_info.rank] if sampler_info.batch_idx == 0 else []  # a sample always matches itself
        other_digests = {digest for rank in originals if rank not in own_ranks for digest in originals[rank]}
        # Many samples may have the same short target, in which case their contexts distinguish them.
        for with_contexts in (False, True):
            digests = _compute_sample_digests(batch, sub_batch_index, with_contexts)
            matches = [index for index, digest in enumerate(digests) if digest in other_digests]
            if own_ranks and not other_digests:  # the dataset is smaller than one batch, which repeats its own samples
                matches = [index for index, digest in enumerate(digests) if digests.index(digest) < index]
            if len(matches) == sampler_info.duplicate_count:
                return _drop_sequences(batch, np.isin(sample_indices, matches))
    raise UnsupportedStepError(
        f"The sampler duplicates {sampler_info.duplicate_count} sample(s) in this batch to pad the ranks, and their "
        "tokens cannot be identified. Return `nll` and `mask` with shape [batch, time], and use a collate function "
        "that is deterministic; or make the sample count divide evenly among the ranks."
    )


def _match_trailing_documents(
    batch: TokenBatch, sub_batch_index: int, originals: Mapping[int | None, list[str]]
) -> BoolArray | None:
    """Select the trailing documents that repeat the start of a first batch, for samples that pack several documents."""
    sampler_info = batch.sampler_infos[sub_batch_index]
    positions = batch.token_positions
    if positions is None or not (positions.is_traced and sampler_info.collate_preserves_order):
        return None
    digests = _compute_sample_digests(batch, sub_batch_index, with_contexts=False)
    starts = {
        start
        for start in range(1, len(digests) - sampler_info.duplicate_count + 1)
        for first_batch in originals.values()
        if first_batch[:1] == [digests[start]] and first_batch[: len(digests) - start] == digests[start:]
    }
    return _get_document_indices(positions, sub_batch_index) >= starts.pop() if len(starts) == 1 else None


def get_original_digests(batch: TokenBatch, sub_batch_index: int) -> list[str]:
    """Return the digests of a pass's first batch, for `drop_matched_duplicates`."""
    target_digests = _compute_sample_digests(batch, sub_batch_index, with_contexts=False)
    return target_digests + _compute_sample_digests(batch, sub_batch_index, with_contexts=True)


def _compute_sample_digests(batch: TokenBatch, sub_batch_index: int, with_contexts: bool) -> list[str]:
    """Return one digest per sample of a sub-batch, or per document if the samples are unknown. [] without ids."""
    if batch.token_positions is None or batch.ids is None:
        return []
    sample_indices = _get_sample_indices(batch, sub_batch_index)
    if sample_indices is None:
        sample_indices = _get_document_indices(batch.token_positions, sub_batch_index)
    sequences = SequenceView(batch, batch.token_positions)
    digests = [""] * (sample_indices.max(initial=-1) + 1)
    for sequence in np.flatnonzero(sample_indices >= 0).tolist():
        digests[sample_indices[sequence]] += sequences.compute_target_digest(sequence)
        if with_contexts:
            digests[sample_indices[sequence]] += sequences.compute_context_digest(sequence) or ""
    return digests


def get_sample_counts(sampler_info: SamplerInfo) -> dict[str, float]:
    """Return the counts from which `diagnose_duplicates` detects that a custom sampler exceeded the dataset size."""
    is_first_batch = sampler_info.batch_idx == 0
    return {
        f"samples of {sampler_info.loader_name}": sampler_info.row_count,
        f"size of {sampler_info.loader_name}": sampler_info.dataset_size * is_first_batch,
        f"padding of {sampler_info.loader_name}": sampler_info.scattered_duplicate_count * is_first_batch,
        f"ranks of {sampler_info.loader_name}": int(is_first_batch),
    }


def diagnose_duplicates(counts: Mapping[str, float]) -> list[Diagnostic]:
    """Return diagnostics if the `counts` of all ranks show that duplicates were counted."""
    diagnostics: list[Diagnostic] = []
    for key, rank_count in counts.items():
        if not (key.startswith("ranks of ") and rank_count):
            continue
        loader = key.removeprefix("ranks of ")
        surplus = counts[f"samples of {loader}"] - counts[f"size of {loader}"] / rank_count
        if 0 < surplus <= counts.get(f"padding of {loader}", 0) / rank_count:
            message = (
                f"The sampler duplicates {surplus:.0f} sample(s) to pad the ranks, and a custom order makes it "
                f"impossible to determine which batches contain them. {_SAMPLER_HINT}"
            )
            diagnostics += DuplicatesDiagnostic("duplicates", message, POOLED_KEYS), make_option_diagnostic(LOADER_KEYS)
        elif 0 < surplus < rank_count:
            # This may be intended oversampling, and it shows only after the pass, when a monitor needs the value.
            message = (
                f"The custom sampler yields {surplus:.0f} more sample(s) than the dataset has, and all are counted. "
                f"If they only pad the ranks, the metrics count those samples twice. {_SAMPLER_HINT}"
            )
            diagnostics.append(Diagnostic("surplus samples", message))
    return diagnostics


def _get_sample_indices(batch: TokenBatch, sub_batch_index: int) -> IntArray | None:
    """Return each sequence's sample index, or -1 in other sub-batches. A sample is a row or a packed document."""
    token_positions = batch.token_positions
    if token_positions is None:
        return None
    is_in_sub_batch = token_positions.sub_batch == sub_batch_index
    samples = batch.sampler_infos[sub_batch_index].sample_count
    if samples == token_positions.layouts[sub_batch_index].row_count:
        return np.where(is_in_sub_batch, token_positions.row, -1)
    if samples == is_in_sub_batch.sum():
        return _get_document_indices(token_positions, sub_batch_index)
    return None


def _get_document_indices(token_positions: TokenPositions, sub_batch_index: int) -> IntArray:
    """Return each sequence's index within the sub-batch, or -1 in other sub-batches."""
    is_in_sub_batch = token_positions.sub_batch == sub_batch_index
    return np.where(is_in_sub_batch, is_in_sub_batch.cumsum() - 1, -1)


def _drop_sequences(batch: TokenBatch, is_duplicate: BoolArray) -> TokenBatch:
    """Remove the sequences that `is_duplicate` [sequences] selects."""
    assert batch.token_positions is not None
    return batch.select_tokens(~is_duplicate[batch.token_positions.sequence])


def assign_replica_roles(rank_digests: list[ReplicaDigests]) -> list[ReplicaRole]:
    """Return the role of each rank, in rank order. A rank that has accumulated no batch is not a replica."""
    first_rank: dict[ReplicaDigests, int] = {}
    for rank, digests in enumerate(rank_digests):
        first_rank.setdefault(digests, rank)
    scored_variant_counts = Counter(digests.inputs for digests in first_rank)
    return [
        ReplicaRole(
            is_counted=first_rank[digests] == rank or not digests.inputs,
            has_partial_rows=scored_variant_counts[digests.inputs] > 1,
        )
        for rank, digests in enumerate(rank_digests)
    ]


def invalidate_sequence_options(totals: Totals, options: Options) -> Totals:
    """Invalidate the options that need whole sequences. `group_by` sums over tokens, so it remains valid."""
    invalid_options = [option for option in options.sequence_options if option != "group_by"]
    if not invalid_options:
        return totals
    names = ", ".join(map(format_option_name, invalid_options))
    message = f"Several ranks score different shards of the same samples, so these options have no results: {names}."
    totals = replace(totals, worst=(), record_chunks=()).invalidate_options(invalid_options)
    return totals.with_diagnostics([Diagnostic("sharded rows", message)])


def _identify_inputs(batch: TokenBatch, rank: int) -> bytes:
    """Return the most reliable available identifier of the samples that a rank received."""
    sampler_info = batch.sampler_infos[0]
    if sampler_info.rank is not None:
        return f"sampler {sampler_info.rank}".encode()
    if sampler_info.contents:
        return sampler_info.contents
    if batch.token_count > 1 and np.ptp(batch.nll) > 0:
        return batch.nll.tobytes()
    return f"rank {rank}".encode()  # a single or constant loss may match another rank's by chance


def _identify_scored_tokens(batch: TokenBatch) -> bytes:
    """Return the ids, as dropout varies the losses, or the losses if equal ids may come with different images."""
    if batch.ids is None or batch.sampler_infos[0].has_non_token_inputs:
        return np.append(batch.nll, batch.token_count).tobytes()
    return batch.ids.tobytes()


def _update_digest(digest: bytes, data: bytes) -> bytes:
    return hashlib.blake2b(digest + data, digest_size=16).digest()
