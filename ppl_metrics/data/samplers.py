"""Inspection of dataloaders: the number of samples in each batch, and which of them are duplicates.

To give every rank the same number of samples, a distributed sampler pads an epoch with its first samples. With five
samples on two ranks, rank 0 gets 0, 2, 4 and rank 1 gets 1, 3, 0. The second 0 is the duplicate, and the first is its
original. A dataloader prepared by accelerate, which is optional and never imported, pads every rank's last batch:

    rank 0    [0, 1]  [4, 0]
    rank 1    [2, 3]  [1, 2]

In both cases, the duplicates are the last samples of a pass, and their originals are in the ranks' first batches.
"""

import gc
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, override

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, default_collate

# The samplers of these packages are known to yield samples in order. A third-party subclass may not.
_ORDER_PRESERVING_PACKAGES = ("torch", "torchdata", "lightning", "lightning_fabric", "pytorch_lightning")
_ORDER_PRESERVING_COLLATORS = ("transformers.data.", "trl.trainer.sft_trainer")

# The limits of the search for dataloaders inside a wrapper.
_MAX_WRAPPER_DEPTH = 6
_MAX_OBJECTS_PER_LEVEL = 1000


class SamplerInfo(NamedTuple):
    """Metadata of one batch, derived from its dataloader and sampler."""

    loader_name: str = ""  # the dataloader's name, or "" if there is only one
    rank: int | None = None  # the rank of the distributed sampler
    sample_count: int | None = None
    collate_preserves_order: bool = False  # the collate function is known to keep the samples in order
    batch_idx: int | None = None  # within the current pass through the dataloader
    has_duplicated_samples: bool = False
    duplicate_count: int = 0  # the number of trailing samples that are duplicates
    is_all_duplicates: bool = False
    has_unknown_duplicates: bool = False  # duplicates are possible, but their count is unknown
    scattered_duplicate_count: int = 0  # the duplicates in a pass of all ranks, if they may be in any batch
    # With a custom sampler, duplicates are detectable only as a total row count above the dataset size.
    dataset_size: int = 0
    row_count: int = 0
    # Without a distributed sampler, only the batch's bytes show whether other ranks received the same batch.
    contents: bytes = b""
    has_non_token_inputs: bool = False  # such as images, which `contents` excludes


class LoaderInfo:
    """The sampling properties of one dataloader. For any other iterable, or None, they are unknown."""

    def __init__(self, source: Any, name: str = "") -> None:
        self.source = source
        self.name = name
        collate = getattr(source, "collate_fn", None)
        while hasattr(collate, "data_collator"):  # a wrapper from transformers' Trainer or from this package
            collate = getattr(collate, "data_collator")  # noqa: B009
        self.uses_default_collate = collate is default_collate
        is_known_collator = getattr(collate, "__module__", "").startswith(_ORDER_PRESERVING_COLLATORS)
        self.collate_preserves_order = self.uses_default_collate or is_known_collator
        self.sample_axis = 0 if self.uses_default_collate else None  # the batch axis; None until it is inferred

        batch_sampler = getattr(source, "batch_sampler", None)
        sampler = getattr(source, "sampler", None)
        if batch_sampler is None and isinstance(sampler, BatchSampler):
            batch_sampler = sampler
        sampler = getattr(batch_sampler, "sampler", sampler)
        self.items_are_batches = batch_sampler is None
        is_in_order = (batch_sampler is None or preserves_order(batch_sampler)) and _yields_in_order(source)

        self.batch_size: int | None = getattr(batch_sampler, "batch_size", None) if is_in_order else None
        self._sample_count = get_length(sampler) if is_in_order else 0  # per pass, on this rank
        self._batch_count = get_length(source) if self._sample_count else 0

        self._rank = sampler.rank if isinstance(sampler, DistributedSampler) else None
        self._has_duplicate = False
        self.total_duplicate_count = 0  # per pass, on all ranks
        dataset = getattr(source, "dataset", None)
        has_known_padding = preserves_order(sampler)
        if isinstance(sampler, DistributedSampler) and has_known_padding:
            unique_count = get_length(getattr(sampler, "dataset", dataset))
            surplus = get_length(sampler) * sampler.num_replicas - unique_count
            # A sampler that does not pad gives the first ranks one more sample, and reduces `total_size`.
            self.total_duplicate_count = max(surplus, 0) if sampler.total_size != unique_count else 0
            self._has_duplicate = is_in_order and sampler.num_replicas - sampler.rank <= self.total_duplicate_count

        self._has_scattered_duplicates = not is_in_order and self.total_duplicate_count > 0
        needs_row_counts = not (is_in_order and has_known_padding) and dist.is_available() and dist.is_initialized()
        self._dataset_size = get_length(dataset) if needs_row_counts and not isinstance(dataset, IterableDataset) else 0

    @property
    def may_have_duplicates(self) -> bool:
        return self.total_duplicate_count > 0 or self._dataset_size > 0

    def get_sampler_info(self, batch_idx: int | None) -> SamplerInfo:
        """Return the metadata of one batch. `batch_idx` is its index in this dataloader, or None if unknown."""
        if batch_idx is None:
            return SamplerInfo(loader_name=self.name)
        if self._batch_count:
            batch_idx %= self._batch_count  # a CombinedLoader may cycle through a short loader

        remaining_samples = self._sample_count - batch_idx * (self.batch_size or 1)
        duplicate_count = int(self._has_duplicate and remaining_samples <= (self.batch_size or 1))
        samples = None
        if self.batch_size is not None and self._batch_count:
            samples = min(self.batch_size, remaining_samples)
        return SamplerInfo(
            loader_name=self.name,
            rank=self._rank,
            sample_count=samples,
            collate_preserves_order=self.collate_preserves_order,
            batch_idx=batch_idx,
            has_duplicated_samples=batch_idx == 0 and (self._rank or 0) < self.total_duplicate_count,
            duplicate_count=duplicate_count,
            is_all_duplicates=duplicate_count == remaining_samples == 1,
            scattered_duplicate_count=self.total_duplicate_count if self._has_scattered_duplicates else 0,
            dataset_size=self._dataset_size,
        )


def preserves_order(sampler: object) -> bool:
    iter_method = getattr(type(sampler), "__iter__", None)
    package = getattr(iter_method, "__module__", "").partition(".")[0]
    return package in _ORDER_PRESERVING_PACKAGES or _is_transformers_sampler(sampler, "DistributedLengthGroupedSampler")


def _yields_in_order(loader: object) -> bool:
    return getattr(loader, "in_order", True) or getattr(loader, "num_workers", 0) < 2


def _is_transformers_sampler(sampler: object, class_name: str) -> bool:
    """Return whether `sampler` iterates as the class of that name in transformers, which is never imported."""
    iter_method = getattr(type(sampler), "__iter__", None)
    is_in_transformers = getattr(iter_method, "__module__", "").startswith("transformers.")
    return is_in_transformers and getattr(iter_method, "__qualname__", "") == f"{class_name}.__iter__"


def get_length(collection: Any) -> int:
    """Return `len(collection)`, or 0 if it has no length. Lightning handles the same two exception types."""
    try:
        return len(collection)
    except (TypeError, NotImplementedError):
        return 0


def inspect_loader(source: Any, name: str = "") -> LoaderInfo:
    """Return a `LoaderInfo` of the class that matches `source`, which may be any iterable."""
    is_dataloader = isinstance(source, DataLoader)
    wrapper = source
    if is_dataloader:  # without batching, it passes on the batches of an iterable dataset
        wrapper = source.dataset if source.batch_size is None and isinstance(source.dataset, IterableDataset) else None
    loader_info = _inspect_dataloader(source, name) if is_dataloader else LoaderInfo(source, name)
    if loader_info.may_have_duplicates and (is_dataloader or preserves_order(source)):  # such as Fabric's wrapper
        return loader_info
    inner_infos = [_inspect_dataloader(loader, name) for loader in _find_dataloaders(wrapper)]
    for inner_info in inner_infos:
        if inner_info.may_have_duplicates:
            has_same_batches = len(inner_infos) == 1 and get_length(source) == get_length(inner_info.source)
            return WrappedLoaderInfo(source, inner_info, has_same_batches)
    return loader_info


def _find_dataloaders(wrapper: object) -> set[Any]:
    """Return the dataloaders that `wrapper` refers to through other iterables, without iterating any of them."""
    loaders: set[Any] = set()
    objects = [wrapper]
    for _ in range(_MAX_WRAPPER_DEPTH):
        iterables = [item for item in objects if isinstance(item, Iterable) and not isinstance(item, str | Tensor)]
        loaders.update(item for item in iterables if isinstance(item, DataLoader))
        wrappers = [item for item in iterables if not isinstance(item, DataLoader)]
        cells = [cell for item in wrappers for cell in getattr(item.__iter__, "__closure__", None) or ()]
        # The referents are an object's attributes, a container's items, or a generator's local variables.
        objects = gc.get_referents(*wrappers, *cells)[:_MAX_OBJECTS_PER_LEVEL]
    return loaders


def _inspect_dataloader(source: Any, name: str) -> LoaderInfo:
    batch_sampler = source.sampler if isinstance(source.sampler, BatchSampler) else source.batch_sampler
    is_prepared = type(source).__module__.startswith("accelerate.")
    # Under tensor parallelism every rank receives the whole batch.
    is_dispatched = is_prepared and hasattr(source, "slice_fn")
    if is_dispatched and source.state.num_processes > 1 and not source.submesh_tp:
        return DispatchedLoaderInfo(source, name)

    skipped_batches = getattr(source, "skip_batches", 0) if is_prepared else 0
    while hasattr(batch_sampler, "skip_batches"):  # unwrap the sampler of `skip_first_batches`
        skipped_batches += batch_sampler.skip_batches
        batch_sampler = getattr(batch_sampler, "batch_sampler", None)
    if is_prepared and not is_dispatched:
        for candidate in (batch_sampler, source.dataset):
            if getattr(candidate, "num_processes", 1) > 1:
                return ShardedLoaderInfo(source, name, candidate, skipped_batches)
    for candidate in (batch_sampler, getattr(batch_sampler, "batch_sampler", None)):
        if _is_transformers_sampler(candidate, "BatchRebalanceSampler"):
            return RebalancedLoaderInfo(source, name, candidate, skipped_batches)
    return LoaderInfo(source, name)


class WrappedLoaderInfo(LoaderInfo):
    """An iterable over a dataloader that may have duplicates. It may reorder rows, so they are matched by digest."""

    def __init__(self, source: Any, inner: LoaderInfo, has_same_batches: bool) -> None:
        super().__init__(None, inner.name)
        self.source = source
        self._inner = inner
        self._has_same_batches = has_same_batches

    @override
    def get_sampler_info(self, batch_idx: int | None) -> SamplerInfo:
        inner = self._inner
        sampler_info = inner.get_sampler_info(batch_idx)
        if self._has_same_batches:
            # The rebalancing sampler has no originals in its first batches, but its duplicates are whole batches.
            is_all_duplicates = sampler_info.is_all_duplicates and isinstance(inner, RebalancedLoaderInfo)
            return sampler_info._replace(collate_preserves_order=False, is_all_duplicates=is_all_duplicates)
        return SamplerInfo(
            loader_name=self.name,
            rank=sampler_info.rank,
            batch_idx=batch_idx,
            has_unknown_duplicates=not get_length(inner.source.dataset) or sampler_info.has_unknown_duplicates,
            scattered_duplicate_count=inner.total_duplicate_count,
            dataset_size=get_length(inner.source.dataset),
        )


class RebalancedLoaderInfo(LoaderInfo):
    """A dataloader with transformers' BatchRebalanceSampler, which pads the last optimizer step to one sample a batch.

    That step's samples are sorted by length, so any of its batches may be a duplicate.
    """

    def __init__(self, source: Any, name: str, sampler: Any, skipped_batches: int) -> None:
        super().__init__(source, name)
        self._sampler = sampler
        self._skipped_batches = skipped_batches
        self._dataset_size = 0
        self._unique_count = len(sampler.lengths) % sampler.effective_batch_size  # in the last optimizer step
        if self._unique_count and not sampler.drop_last:
            self.total_duplicate_count = max(0, sampler.dp_size * sampler.grad_accum - self._unique_count)
        self._last_step_start = len(sampler) - sampler.grad_accum  # a batch index

    @override
    def get_sampler_info(self, batch_idx: int | None) -> SamplerInfo:
        sampler_info = SamplerInfo(self.name, self._sampler.rank, None, self.collate_preserves_order, batch_idx)
        if batch_idx is None or not self.total_duplicate_count:
            return sampler_info
        index = batch_idx + self._skipped_batches - self._last_step_start
        if not _yields_in_order(self.source):
            return sampler_info._replace(
                scattered_duplicate_count=self.total_duplicate_count, dataset_size=len(self._sampler.lengths)
            )
        if index < 0 or self._replay_last_step()[index % self._sampler.grad_accum] < self._unique_count:
            return sampler_info
        return sampler_info._replace(sample_count=1, duplicate_count=1, is_all_duplicates=True)

    def _replay_last_step(self) -> list[int]:
        """Return each of this rank's batches as an index into the step's samples, which end in the duplicates."""
        sampler = self._sampler
        order = torch.arange(len(sampler.lengths), device="cpu")
        if sampler.shuffle:
            generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
            order = torch.randperm(len(order), generator=generator, device="cpu")
        indices = torch.arange(-self._unique_count, self.total_duplicate_count, device="cpu") % len(order)
        lengths = [sampler.lengths[index] for index in order[indices].tolist()]
        sampler_class = next(cls for cls in type(sampler).__mro__ if "__iter__" in vars(cls))
        step_sampler = sampler_class(
            lengths, len(lengths), sampler.dp_size, sampler.grad_accum, shuffle=False, rank=sampler.rank
        )
        return [index for (index,) in step_sampler]


class ShardedLoaderInfo(LoaderInfo):
    """An accelerate dataloader that each rank shards. `shard` is a BatchSamplerShard or an IterableDatasetShard."""

    def __init__(self, source: Any, name: str, shard: Any, skipped_batches: int) -> None:
        super().__init__(source, name)
        self._shard = shard
        self._skipped_batches = skipped_batches
        self._pads_batches = getattr(shard, "even_batches", True) and not shard.drop_last

        self.batch_size = shard.batch_size
        if shard.split_batches:
            self.batch_size = shard.batch_size // shard.num_processes
        # The length of a pass, in samples or, if the batches have no fixed size, in batches. 0 if it is not known.
        if shard is source.dataset:
            self._total_length = get_length(shard.dataset)
        elif self.batch_size is None:
            self._total_length = get_length(shard.batch_sampler)
        else:
            self._total_length = get_length(shard.batch_sampler.sampler) if preserves_order(shard.batch_sampler) else 0

        self._dataset_size = 0
        if self._pads_batches:
            self.total_duplicate_count = -self._total_length % (shard.num_processes * (self.batch_size or 1))

    @property
    @override
    def may_have_duplicates(self) -> bool:
        return self._pads_batches and (self.total_duplicate_count > 0 or not self._total_length)

    @override
    def get_sampler_info(self, batch_idx: int | None) -> SamplerInfo:
        rank = self._shard.process_index
        sampler_info = SamplerInfo(
            loader_name=self.name, rank=rank, batch_idx=batch_idx, collate_preserves_order=self.collate_preserves_order
        )
        if batch_idx is None:
            return sampler_info
        if not self._total_length:
            return sampler_info._replace(has_unknown_duplicates=self._pads_batches and self.source.end_of_dataloader)
        if not _yields_in_order(self.source):
            return sampler_info._replace(
                scattered_duplicate_count=self.total_duplicate_count, dataset_size=get_length(self.source.dataset)
            )

        batch_size = self.batch_size or 1
        world_size = self._shard.num_processes
        first_sample = ((batch_idx + self._skipped_batches) * world_size + rank) * batch_size
        unique_count = max(0, min(batch_size, self._total_length - first_sample))
        duplicate_count = batch_size - unique_count if self._pads_batches else 0
        has_duplicates = self.total_duplicate_count > 0
        return sampler_info._replace(
            sample_count=None if self.batch_size is None else unique_count + duplicate_count,
            has_duplicated_samples=has_duplicates and first_sample < world_size * batch_size and unique_count > 0,
            duplicate_count=duplicate_count,
            is_all_duplicates=duplicate_count == batch_size,
        )


class DispatchedLoaderInfo(LoaderInfo):
    """An accelerate dataloader that rank 0 dispatches. The last batch is padded with rows from the first batch."""

    def __init__(self, source: Any, name: str) -> None:
        super().__init__(source, name)
        if self.batch_size is not None and source.split_batches:
            self.batch_size //= source.state.num_processes
        if self.batch_size is not None:
            self.total_duplicate_count = -get_length(source.dataset) % source.state.num_processes

    @property
    @override
    def may_have_duplicates(self) -> bool:
        return True

    @override
    def get_sampler_info(self, batch_idx: int | None) -> SamplerInfo:
        source = self.source
        rank = source.state.process_index
        sampler_info = SamplerInfo(
            self.name,
            rank=rank,
            sample_count=self.batch_size,
            batch_idx=batch_idx,
            has_duplicated_samples=batch_idx == 0,
        )
        batch_count = get_length(source)
        is_last = source.end_of_dataloader and (not batch_count or batch_idx == batch_count - source.skip_batches - 1)
        if batch_idx is None or not is_last:
            return sampler_info

        batch_size = math.ceil(source.remainder / source.state.num_processes)
        duplicate_count = batch_size - max(0, min(batch_size, source.remainder - rank * batch_size))
        # Without a length, prefetching sets `end_of_dataloader` too early, so duplicates must be matched by digest.
        is_length_known = batch_count > 0
        return sampler_info._replace(
            sample_count=batch_size,
            collate_preserves_order=is_length_known,
            has_duplicated_samples=sampler_info.has_duplicated_samples and duplicate_count < batch_size,
            duplicate_count=duplicate_count,
            is_all_duplicates=is_length_known and duplicate_count == batch_size,
        )
