"""Find the batch element that each target came from, by replaying the traced operations on index tensors.

    batch ids             [[7, 3, 9],     source indices    [[1, 2, 3],
                           [5, 8, 0]]                        [4, 5, 6]]
    ids[:, 1:].flatten()  [3, 9, 8, 0]                      [2, 3, 5, 6]

The third target is therefore the fifth id of the batch: row 1, column 1. An index tensor stores each source index plus
`_INDEX_OFFSET`, which distinguishes it from a padding constant and from a sum of indices.
"""

import logging
import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_metrics.data.batch import KeyPath, SubBatch
from ppl_metrics.data.token_batch import IntArray
from ppl_metrics.tracing.graph import CONSTANT, LOSS, Node, RecordedOp
from ppl_metrics.tracing.tracer import Tracer

_INDEX_OFFSET = 1 << 40
_MAX_NON_BATCH_NUMEL = 1 << 22  # a larger tensor outside the batch is a corpus that the module stores
_VALUE_DEPENDENT_OPS = frozenset({"sort", "msort", "topk", "max", "min", "amax", "amin", "mode", "median", "unique"})
_INJECTIVE_OPS = frozenset({"__getitem__", "view", "reshape", "flatten", "transpose", "squeeze", "unsqueeze", "pad"})


class Origin(NamedTuple):
    """A tensor that targets come from. Its source indices start at `first_index`, in sample-major order."""

    first_index: int
    shape: tuple[int, ...]
    sample_axis: int | None
    sub_batch: int | None  # None if the tensor is not in the batch and there are several sub-batches
    path: KeyPath | None  # None if the tensor is not in the batch
    listed_sample: int | None  # the list index, if the whole tensor is one sample of a list

    @property
    def row_count(self) -> int:
        return 1 if self.sample_axis is None else self.shape[self.sample_axis]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Provenance(NamedTuple):
    """The source index of each element of one tensor, and the origins that those indices refer to."""

    index_tensor: Tensor
    origins: frozenset[Origin]
    before_selection: Tensor | None = None  # the index tensor before boolean or advanced indexing


class ProvenanceResolver:
    """Computes the provenance of the nodes of one step."""

    def __init__(self, tracer: Tracer, sub_batches: list[SubBatch]) -> None:
        self.sub_batches = sub_batches
        self.batch_nodes = tracer.get_batch_nodes(sub_batches)
        self.next_index = 1
        self._tracer = tracer
        self._provenances: dict[Node, Provenance | None] = {}
        self._origin_provenances: dict[Node, Provenance] = {}
        self._fill_nodes: set[Node] = set()  # fill values: built from scalar ids outside the batch, such as EOS
        self._axis_1_nodes: set[Node] = set()  # batch tensors whose sample axis the step treats as axis 1

    def find_sliced_origin(self, node: Node) -> Origin | None:
        """Return the batch tensor that `node` is only a slice or reshape of, so that no target can occur twice."""
        consumer = node
        while node not in self.batch_nodes:
            consumer = node
            op = node.op
            if node.pointwise_source is not None:
                node = node.pointwise_source
            elif op is not None and len(op.operands) == 1 and op.traits.name in _INJECTIVE_OPS:
                node = op.operands[0].node or node
            else:
                return None
        self._detect_sample_axis_1(node, consumer)
        return self._make_origin(node, first_index=0)

    def is_embedding_input(self, sub_batch: int, path: KeyPath) -> bool:
        """Return whether the step passed all or part of the batch tensor at `path` to an embedding."""
        ancestors, _ = self._sort_topologically(self._tracer.embedding_inputs.to_list(), visited=set())
        return any(self.batch_nodes.get(node) == (sub_batch, path) for node in ancestors)

    def resolve_provenances(self, nodes: list[Node]) -> list[Provenance]:
        order, use_counts = self._sort_topologically(nodes, visited=set(self._provenances))
        for node in order:
            self._provenances[node] = self._replay_node(node)
            for source in self._get_sources(node):
                use_counts[source] -= 1
                if not use_counts[source] and source.op is not None:  # a growing prefix would use quadratic memory
                    del self._provenances[source]
        return [self._provenances[node] or self.register_origin(node) for node in nodes]

    def register_origin(self, node: Node) -> Provenance:
        """Assign new source indices to the elements of `node`, unless it is an origin already."""
        if node not in self._origin_provenances:
            origin = self._make_origin(node, first_index=self.next_index)
            self.next_index += origin.size
            indices = np.arange(_INDEX_OFFSET + origin.first_index, _INDEX_OFFSET + self.next_index)
            if axis := origin.sample_axis:
                other_axes = origin.shape[:axis] + origin.shape[axis + 1 :]
                indices = np.moveaxis(indices.reshape(origin.row_count, *other_axes), 0, axis).copy()
            index_tensor = torch.from_numpy(indices.reshape(origin.shape))
            self._origin_provenances[node] = Provenance(index_tensor, frozenset([origin]))
        return self._origin_provenances[node]

    def _sort_topologically(self, nodes: list[Node], visited: set[Node]) -> tuple[list[Node], Counter[Node]]:
        """Return the ancestors in order, with use counts. Recursion would overflow on a loop over time steps."""
        order = []
        use_counts = Counter(nodes)
        stack = [(node, False) for node in reversed(nodes)]
        while stack:
            node, is_expanded = stack.pop()
            if is_expanded:
                order.append(node)
            elif node not in visited:
                visited.add(node)
                stack.append((node, True))
                for source in reversed(self._get_sources(node)):
                    use_counts[source] += 1
                    stack.append((source, False))
                    self._detect_sample_axis_1(source, node)
        return order, use_counts

    def _get_sources(self, node: Node) -> list[Node]:
        """Return the nodes whose elements are copied into `node`."""
        if node in self.batch_nodes or node.step_token is not self._tracer.step_token or node.kind == LOSS:
            return []
        if node.pointwise_source is not None:
            return [node.pointwise_source]
        if node.op is None or node.op.traits.name in _VALUE_DEPENDENT_OPS:
            return []
        return [operand.node for operand in node.op.operands if operand.node is not None and operand.values is None]

    def _replay_node(self, node: Node) -> Provenance | None:
        """Return the provenance of `node`, or None for a fill value and for a tensor that is too large to index."""
        sources = self._get_sources(node)
        inputs = [provenance for source in sources if (provenance := self._provenances[source]) is not None]
        if inputs and node.op is None:
            return inputs[0]
        if inputs and node.op is not None and not self._defines_new_rows(node, merge_origins(inputs)):
            return self._replay_op(node, node.op, inputs) or self.register_origin(node)
        if inputs or node in self.batch_nodes:
            return self.register_origin(node)

        is_fill_value = self._fill_nodes.issuperset(sources) if sources else node.shape.numel() == 1
        if is_fill_value or node.kind == CONSTANT:
            self._fill_nodes.add(node)
            return None
        return self.register_origin(node) if node.shape.numel() <= _MAX_NON_BATCH_NUMEL else None

    def _replay_op(self, node: Node, op: RecordedOp, inputs: list[Provenance]) -> Provenance | None:
        """Run `op` on index tensors. Return None if it does more than rearrange elements."""
        tensors = []
        has_fill_values = op.traits.name == "pad"
        for operand in op.operands:
            assert operand.node is not None
            if operand.values is not None:
                tensors.append(operand.values)
            elif (provenance := self._provenances[operand.node]) is not None:
                tensors.append(provenance.index_tensor)
            else:
                tensors.append(torch.zeros((), dtype=torch.int64, device="cpu").expand(operand.node.shape))
                has_fill_values = True
        if op.traits.is_in_place:
            tensors[0] = tensors[0].clone()
        try:
            result = op.run(tensors)[node.index]
        except (RuntimeError, IndexError, TypeError, ValueError):
            logging.getLogger(__name__).debug("Could not replay `%s` on index tensors.", op.traits.name, exc_info=True)
            return None
        if result.dtype != torch.int64 or result.shape != node.shape:
            return None

        if has_fill_values and result.ndim:
            result = _link_fill_values(result)
        before_selection = inputs[0].before_selection
        is_selection = any(operand.values is not None for operand in op.operands) and result.shape != tensors[0].shape
        if is_selection and before_selection is None:
            before_selection = inputs[0].index_tensor
        return Provenance(result, merge_origins(inputs), before_selection)

    # Inference of the sample axis

    def _make_origin(self, node: Node, first_index: int) -> Origin:
        shape = tuple(node.shape)
        if node not in self.batch_nodes:
            axis = self._find_row_axis(node)
            if axis is None and len(shape) > 1 and shape[-1] > 1:
                axis = 0
            sub_batch_index = 0 if len(self.sub_batches) == 1 else None
            return Origin(first_index, shape, axis, sub_batch_index, path=None, listed_sample=None)

        index, path = self.batch_nodes[node]
        sub_batch = self.sub_batches[index]
        listed_sample = sub_batch.get_listed_sample_index(path)
        if node in self._axis_1_nodes:
            axis = 1
        else:
            axis = sub_batch.find_sample_axis(shape) if listed_sample is None else None
        return Origin(first_index, shape, axis, index, path, listed_sample)

    def _detect_sample_axis_1(self, source: Node, consumer: Node) -> None:
        """Record `source` if `consumer` drops the leading axis of a pre-batched item, or shifts along axis 0."""
        if source not in self.batch_nodes or consumer.op is None:
            return
        loader = self.sub_batches[self.batch_nodes[source][0]].loader
        if loader.batch_size == 1 and len(consumer.shape) > 1 and source.shape == (1, *consumer.shape):
            self._axis_1_nodes.add(source)
        if loader.sample_axis is None and len(source.shape) == 2 and consumer.op.traits.name == "__getitem__":
            key = consumer.op.args[1]
            first_key = key[0] if isinstance(key, tuple) and key else key
            if first_key == slice(1, None) and consumer.shape[1:] == source.shape[1:]:
                self._axis_1_nodes.add(source)

    def _defines_new_rows(self, node: Node, origins: frozenset[Origin]) -> bool:
        """Return whether `node`'s rows are the sequences, as after `flat.view(B, T)` or `cat([prompt, answer], 1)`."""
        has_listed_samples = any(origin.listed_sample is not None for origin in origins)
        if len(node.shape) < 2 or len(self.sub_batches) > 1 or has_listed_samples:
            return False
        if all(origin.sample_axis is None for origin in origins):
            return node.shape[-1] > 1 and (self._find_row_axis(node) is not None or min(node.shape) > 1)
        if len(origins) == 1:
            return False
        # Concatenation along time preserves the row count; concatenation along the sample axis increases it.
        first = min(origins)
        if len(first.shape) == len(node.shape):
            return node.shape[first.sample_axis or 0] == first.row_count
        return self._find_row_axis(node) is not None

    def _find_row_axis(self, node: Node) -> int | None:
        """Return the first axis whose length is the batch size, for a tensor that the step created."""
        sub_batch = self.sub_batches[0]
        row_count = sub_batch.row_count or sub_batch.loader.batch_size
        return next((axis for axis, length in enumerate(node.shape) if length == row_count), None)


def get_source_indices(index_tensors: list[Tensor]) -> IntArray:
    """Return the concatenated source indices: 0 if unknown, and `-i` for a fill value that follows element `i`."""
    values = np.concatenate([index_tensor.numpy().ravel() for index_tensor in index_tensors])
    indices = np.abs(values) - _INDEX_OFFSET
    is_known = (indices > 0) & (indices < _INDEX_OFFSET)
    return np.where(is_known, indices * np.sign(values), 0)


def merge_origins(provenances: list[Provenance]) -> frozenset[Origin]:
    if len(provenances) == 1:
        return provenances[0].origins
    return frozenset().union(*(provenance.origins for provenance in provenances))


def _link_fill_values(index_tensor: Tensor) -> Tensor:
    """Assign a fill value that directly follows an id, such as an appended EOS, to the sequence of that id."""
    previous = F.pad(index_tensor[..., :-1], (1, 0))
    return index_tensor.where(index_tensor.abs() > _INDEX_OFFSET, -previous.clamp(min=0))
