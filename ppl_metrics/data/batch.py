"""The input batch of a step, split into one sub-batch per dataloader."""

import functools
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ppl_metrics.data.samplers import LoaderInfo, SamplerInfo, inspect_loader
from ppl_metrics.utilities import transfer
from ppl_metrics.utilities.checks import INTEGER_DTYPES

logger = logging.getLogger(__name__)

KeyPath = tuple[Any, ...]  # the keys that index a tensor in a nested batch


# Hugging Face's names for the integer tensors that hold token metadata instead of token ids.
_MASK_AND_POSITION_KEYS = (
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "seq_idx",
)


class SubBatch:
    """The part of a batch that comes from one dataloader."""

    def __init__(self, data: Any, loader: LoaderInfo, batch_idx: int | None = None) -> None:
        self.data = data
        self.loader = loader
        # Keep references to the entries and tensors, because the step may pop them from the batch.
        self.entries = dict(data) if isinstance(data, (dict, Mapping)) else {}
        self.tensors: dict[KeyPath, Tensor] = {}
        self.shapes: dict[KeyPath, torch.Size] = {}
        for path, leaf in iterate_leaves(data):
            if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
                self.tensors[path] = leaf
                self.shapes[path] = leaf.shape
        self._is_list = isinstance(data, list)

        sampler_info = self.sampler_info = loader.get_sampler_info(batch_idx)
        if data is None:  # the step fetched several batches itself
            self.sampler_info = sampler_info._replace(sample_count=None, is_all_duplicates=False)
        if sampler_info.dataset_size:
            self.sampler_info = self.sampler_info._replace(row_count=sampler_info.sample_count or self.row_count or 0)

    def release(self) -> None:
        """Drop the references to the batch, except to tensors that may be token ids or their masks."""
        self.data = None
        self.entries = {}
        # A uint8 tensor with more than two dimensions is an image.
        id_shapes = {
            tensor.shape
            for tensor in self.tensors.values()
            if tensor.dtype in INTEGER_DTYPES and (tensor.dtype is not torch.uint8 or tensor.ndim < 3)
        }
        self.tensors = {path: tensor for path, tensor in self.tensors.items() if tensor.shape in id_shapes}

    @property
    def needs_contents(self) -> bool:
        return self.sampler_info.rank is None and dist.is_available() and dist.is_initialized()

    def finalize_sampler_info(self) -> SamplerInfo:
        """Return the complete sampler information. If `needs_contents` is true, `tensors` must be on the host."""
        if not self.needs_contents:
            return self.sampler_info
        if any(tensor.shape != self.shapes[path] for path, tensor in self.tensors.items()):
            contents = b"sharded in place"  # for example, by `context_parallel`
        else:
            contents = b"".join(transfer.to_numpy(tensor).tobytes() for tensor in self.tensors.values())
        return self.sampler_info._replace(contents=contents, has_non_token_inputs=len(self.tensors) < len(self.shapes))

    def find_tensors_by_suffix(self, suffix: str) -> dict[KeyPath, Tensor]:
        return {path: tensor for path, tensor in self.tensors.items() if path and str(path[-1]).endswith(suffix)}

    @property
    def row_count(self) -> int | None:
        """The row count according to the tensor shapes, because the loader may count a whole batch as one sample."""
        for shape in self.shapes.values():
            if len(shape) > 1:
                return shape[self.find_sample_axis(shape) or 0]
        return self.sampler_info.sample_count

    def find_sample_axis(self, shape: tuple[int, ...]) -> int | None:
        """Return the batch axis of a tensor of this `shape`, or None for a 1-D tensor that has no batch axis.

        An unambiguous result is cached in `loader.sample_axis`, to resolve later batches with square tensors.
        """
        loader = self.loader
        if not shape:
            return None
        if loader.uses_default_collate:
            return 0
        if len(shape) == 1:
            return 0 if shape[0] == self.row_count else None

        samples = self.sampler_info.sample_count
        if samples is None and loader.sample_axis is None:
            # Only the last batch of an iterable dataset can be partial, so match the batch size until an axis is known.
            samples = loader.batch_size or self._infer_sample_count()
        matching_axes = [axis for axis, length in enumerate(shape) if length == samples]
        if matching_axes in ([0], [1]):
            if loader.batch_size is not None:
                loader.sample_axis = matching_axes[0]
            return matching_axes[0]
        if samples is None or loader.sample_axis in matching_axes:
            return loader.sample_axis or 0
        return 0

    def _infer_sample_count(self) -> int | None:
        """Return the length of the 1-D tensors, such as class labels: one entry per sample, unless rows are packed."""
        if self.find_tensors_by_suffix("position_ids"):
            return None
        lengths = {
            shape[0] for path, shape in self.shapes.items() if len(shape) == 1 and not is_mask_or_positions(path)
        }
        return lengths.pop() if len(lengths) == 1 else None

    @functools.cached_property
    def listed_sample_count(self) -> int:
        """The number of samples if the batch is an unstacked list of samples, and otherwise 0."""
        shapes = self.shapes.values()
        samples = self.sampler_info.sample_count
        if samples is None:
            is_ragged = len(set(shapes)) > 1 and all(len(shape) < 2 for shape in shapes)
            return len({path[0] for path in self.shapes}) if self._is_list and is_ragged else 0
        is_stacked = self.loader.uses_default_collate or all(samples in shape for shape in shapes)
        return 0 if is_stacked else samples

    def get_listed_sample_index(self, path: KeyPath) -> int | None:
        """Return the index of the sample that contains the tensor at `path`, if the batch is a list of samples."""
        if not self.listed_sample_count:
            return None
        for depth, key in enumerate(path):
            siblings = {other_path[depth] for other_path in self.shapes if other_path[:depth] == path[:depth]}
            if isinstance(key, int) and len(siblings) == self.listed_sample_count:
                return key
        return None


class LoaderCollection:
    """The dataloaders of one stage, nested in lists or dicts. They have names only if there are several."""

    def __init__(self, nested: object, is_nested: bool = True) -> None:
        self.nested = nested
        self.resume_batch_idx = 0  # the batch index at which the epoch was resumed
        is_container = is_nested and isinstance(nested, Mapping | list | tuple)
        leaves = iterate_leaves(nested) if is_container else [((), nested)]
        self._paths = [path for path, _ in leaves]
        names = _make_loader_names(self._paths)
        self.loader_infos = [inspect_loader(source, name) for (_, source), name in zip(leaves, names, strict=True)]

    def split(self, batch: object, batch_idx: int | None, loader_idx: int | None = None) -> list[SubBatch]:
        """Return one sub-batch per dataloader. `loader_idx` is None unless the dataloaders run sequentially."""
        if len(self.loader_infos) == 1 or loader_idx is not None:
            sources = [(batch, self.loader_infos[loader_idx or 0])]
        else:
            entries = zip([_get_by_path(batch, path) for path in self._paths], self.loader_infos, strict=True)
            sources = [(data, loader) for data, loader in entries if data is not None]

        sub_batches = []
        for data, loader in sources:
            has_restarted = self.resume_batch_idx and not hasattr(loader.source, "state_dict")
            index = batch_idx - self.resume_batch_idx if batch_idx is not None and has_restarted else batch_idx
            sub_batches.append(SubBatch(data, loader, index))
        return sub_batches or [SubBatch(batch, LoaderInfo(None))]


def is_mask_or_positions(path: KeyPath) -> bool:
    return bool(path) and str(path[-1]).endswith(_MASK_AND_POSITION_KEYS)


def iterate_leaves(nested: object, path: KeyPath = ()) -> list[tuple[KeyPath, Any]]:
    """Return `(path, leaf)` for the leaves of nested mappings, lists, tuples and dataclasses."""
    # The `Mapping` check runs Python code, so the common types come first.
    children: Iterable[tuple[Any, Any]]
    if isinstance(nested, Tensor):
        return [(path, nested)]
    if isinstance(nested, (list, tuple)):
        children = zip(getattr(nested, "_fields", range(len(nested))), nested, strict=True)
    elif isinstance(nested, (dict, Mapping)):
        children = nested.items()
    elif is_dataclass(nested):
        children = [(field.name, getattr(nested, field.name, None)) for field in fields(nested)]
    else:
        return [(path, nested)]
    leaves: list[tuple[KeyPath, Any]] = []
    for key, child in children:
        if isinstance(child, (Tensor, str)):
            leaves.append(((*path, key), child))
        elif not isinstance(child, (int, float)):  # a list of Python numbers may be long
            leaves += iterate_leaves(child, (*path, key))
    return leaves


def _make_loader_names(paths: list[KeyPath]) -> list[str]:
    if len(paths) == 1:
        return [""]
    names = ["/".join(map(str, path)) or "unnamed" for path in paths]
    name_counts = Counter(names)  # the keys 1 and "1" give the same name
    return [name if name_counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _get_by_path(batch: Any, path: KeyPath) -> Any:
    try:
        for key in path:
            batch = batch[key]
    except (LookupError, TypeError):  # a transfer hook has changed the structure of the batch
        logger.debug("The batch has no entry for the dataloader at %s.", path, exc_info=True)
        return None
    return batch
