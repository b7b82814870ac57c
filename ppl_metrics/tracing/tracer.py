"""Records the operations that a step applies to its ids and its losses, so that both can be replayed.

Each traced tensor is tagged: it stores its `Node` in an attribute. For this step:

    target = ids[:, 1:]                                      # IDS:  `__getitem__` of the batch's `ids`
    mask = target != 0                                       # DATA: a pointwise function of `target`
    nll = F.cross_entropy(logits, target, reduction="none")  # LOSS: the result of a loss call
    loss = (nll * mask).sum()                                # LOSS: `sum` of `mul` of `nll` and a copy of `mask`

`analysis.provenance` replays the first line to find each target's position in the batch, and `analysis.token_weights`
replays the last to find the counted tokens. The logits have no node: the trace stores only copies of masks and indices.

This module also runs under torch.compile, which can track no per-tensor state other than attributes.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ppl_metrics.data.batch import KeyPath, SubBatch, is_mask_or_positions
from ppl_metrics.tracing.graph import (
    ACTIVATION,
    CAST_OPS,
    CONSTANT,
    DATA,
    FACTORY_OPS,
    FROZEN,
    IDS,
    LOSS,
    WRITE_OPS,
    DynamicFloat,
    LinkedList,
    Node,
    Operand,
    Operation,
    OpTraits,
    RecordedOp,
    TensorKind,
    detach_copy,
    find_instances,
    get_op_traits,
    make_recorded_op,
    replace_instances,
)
from ppl_metrics.utilities import torch_internals
from ppl_metrics.utilities.checks import INTEGER_DTYPES
from ppl_metrics.utilities.transfer import DeviceStream, add_current_stream

_UNTAGGED_KINDS: dict[torch.dtype, TensorKind] = {torch.bool: DATA, **dict.fromkeys(INTEGER_DTYPES, IDS)}
_SHAPE_AS_OPS: dict[str, Any] = {"view_as": Tensor.reshape, "reshape_as": Tensor.reshape, "expand_as": Tensor.expand}


class Tracer:
    """The trace of one step. Concurrent tracers need different values of `tag`, the name of the tensor attribute."""

    def __init__(self, tag: str, sub_batches: list[SubBatch]) -> None:
        self.tag = tag
        self.step_token = object()  # identifies this step's nodes, because compiled code leaves some stale tags
        self.loss_ops: LinkedList[list[Node]] = LinkedList()  # the results of each operation on losses, in order
        self.records_with_tensors: LinkedList[object] = LinkedList()  # their tensors are copied to the host
        self.compiled_outputs: LinkedList[object] = LinkedList()  # recorded since the last eager operation
        self.embedding_inputs: LinkedList[Node] = LinkedList()  # these are ids even if they hold only 0 and 1
        self.streams: set[DeviceStream] = set()  # on which the tensors of the records were computed
        self.reorders_rows = False
        self.max_mask_numel = 1 << 16  # a larger operand of a loss operation is treated as an activation
        self._tagged_tensors: list[weakref.ref[Tensor]] = []
        self._initial_nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}  # by `id(tensor)`
        for sub_batch in sub_batches:
            for path, tensor in sub_batch.tensors.items():
                is_ids = tensor.dtype in INTEGER_DTYPES and not is_mask_or_positions(path)
                self._create_source_node(tensor, IDS if is_ids else DATA)

    # Tags

    def get_node(self, tensor: Tensor) -> Node | None:
        node = getattr(tensor, self.tag, None)
        return node if isinstance(node, Node) else None

    def get_kind(self, tensor: Tensor) -> TensorKind | None:
        """Return the kind of `tensor`, which is None (`ACTIVATION`) for an activation or a parameter."""
        node = getattr(tensor, self.tag, None)
        return node.kind if isinstance(node, Node) else _UNTAGGED_KINDS.get(tensor.dtype)

    def get_or_create_node(self, tensor: Tensor) -> Node:
        """Return the node of `tensor`, and start tracing it if it has none."""
        return self.get_node(tensor) or self._create_source_node(
            tensor, IDS if tensor.dtype in INTEGER_DTYPES else DATA
        )

    def attach_node(self, tensor: Tensor, kind: TensorKind, op: RecordedOp | None = None, index: int = 0) -> Node:
        node = Node(self.step_token, kind, tensor.shape, tensor.dtype, tensor.requires_grad, op, index)
        setattr(tensor, self.tag, node)
        if not is_compiling():
            self._tagged_tensors.append(weakref.ref(tensor))
        elif kind == LOSS and not tensor.requires_grad:
            # Storing a tensor makes it a graph output, so only a possible running sum is stored for tag removal.
            self.compiled_outputs.add(tensor)
        return node

    def register_record(self, record: object) -> None:
        """Register an object whose tensor attributes must be copied to the host."""
        self.records_with_tensors.add(record)
        if is_compiling():
            self.compiled_outputs.add(record)
        else:
            add_current_stream(self.streams, vars(record).values())

    def get_batch_nodes(self, sub_batches: list[SubBatch]) -> dict[Node, tuple[int, KeyPath]]:
        """Map the node that each batch tensor had before any in-place change to its sub-batch index and key path."""
        nodes: dict[Node, tuple[int, KeyPath]] = {}
        for index, sub_batch in enumerate(sub_batches):
            for path, tensor in sub_batch.tensors.items():
                initial = self._initial_nodes.get(id(tensor))
                node = initial[1] if initial is not None and initial[0]() is tensor else self.get_node(tensor)
                if node is not None:
                    nodes.setdefault(node, (index, path))
        return nodes

    def clone_compiled_outputs(self) -> None:
        """Clone the tensors that compiled code recorded, because the next call overwrites a CUDA graph's outputs."""
        records = self.compiled_outputs.to_list()
        self.compiled_outputs = LinkedList()
        for record in records:
            if isinstance(record, Tensor):
                self._tagged_tensors.append(weakref.ref(record))
                continue
            add_current_stream(self.streams, vars(record).values())
            for name, value in vars(record).items():
                if isinstance(value, Tensor):
                    setattr(record, name, value.clone())

    def remove_tags(self) -> None:
        if self.compiled_outputs.last is not None:
            self.clone_compiled_outputs()
        for reference in self._tagged_tensors:
            if (tensor := reference()) is not None:
                vars(tensor).pop(self.tag, None)
        self._tagged_tensors = []

    def _create_source_node(self, tensor: Tensor, kind: TensorKind) -> Node:
        if is_compiling():  # tagging a buffer would cause a recompilation at the next step
            return Node(self.step_token, kind, tensor.shape, tensor.dtype, has_gradient=False)
        node = self.attach_node(tensor, kind)
        self._initial_nodes[id(tensor)] = self._tagged_tensors[-1], node
        if kind == IDS:
            self.max_mask_numel = max(self.max_mask_numel, 4 * node.shape.numel())
        return node

    # Recording

    def run_traced(self, func: Callable[..., Tensor], tensor: Tensor, *args: Any) -> Tensor:
        """Run `func(tensor, *args)` and record it as if the step had called it."""
        result = func(tensor, *args)
        self._record_as(func, tensor, args, result)
        return result

    def record_layout_op(
        self, func: Callable[..., Any], traits: OpTraits, args: Any, kwargs: dict[str, Any], result: Tensor
    ) -> bool:
        """Record a slice, a reshape or a copy of ids or a mask. Return False if `record` is needed instead.

        This is the common case of `_record_data` in eager code: one tensor argument, and a result of the same dtype.
        """
        node = getattr(args[0], self.tag, None) if args else None
        if type(node) is not Node or node.kind not in (IDS, DATA) or node.step_token is not self.step_token:
            return False
        if result is args[0]:
            return True
        if type(result) is not Tensor or result.dtype != node.dtype:
            return False
        if find_instances(Tensor, (*args[1:], *kwargs.values())):
            return False
        result_node = self.attach_node(result, node.kind)
        result_node.is_derived_from_floats = node.is_derived_from_floats
        if traits.is_pointwise:
            result_node.pointwise_source = node
        else:
            operand = Operand(node, None)
            result_node.op = RecordedOp(func, traits, [operand, *args[1:]], kwargs, [operand], False)
        return True

    def record(self, operation: Operation, overwritten: Tensor | None = None) -> None:
        """Record `operation`. If it wrote losses into a buffer in place, `overwritten` holds the previous contents."""
        name = operation.traits.name
        kinds = operation.kinds
        if name in FACTORY_OPS or (name in ("new", "new_tensor") and isinstance(operation.args[-1], int)):
            self._tag_without_history(operation.results, CONSTANT)
        elif name in ("new", "new_tensor") or not kinds or self._record_as_unary(operation):
            return
        elif LOSS in kinds:
            self._record_loss(operation, overwritten)
        elif ACTIVATION in kinds:
            if name == "embedding" and (ids := self.get_node(operation.tensors[0])) is not None:
                self.embedding_inputs.add(ids)
            self._tag_without_history(operation.results, ACTIVATION)
        elif FROZEN in kinds:
            self._tag_without_history(operation.results, FROZEN)
        elif IDS in kinds or DATA in kinds or name == "__setitem__":
            self._record_data(operation)
        else:
            self._tag_without_history(operation.results, CONSTANT)

    def _record_as_unary(self, operation: Operation) -> bool:
        """Record an operation without the tensors that supply only a shape or a dtype. Return whether it has any."""
        name = operation.traits.name
        if len(operation.tensors) == 1:
            return False
        if name == "broadcast_tensors":  # torch.distributions broadcasts ids with logits
            for tensor, result in zip(operation.tensors, operation.results, strict=True):
                self._record_as(Tensor.expand, tensor, (result.shape,), result)
        elif name in _SHAPE_AS_OPS:
            result = operation.results[0]
            self._record_as(_SHAPE_AS_OPS[name], operation.tensors[0], (result.shape,), result)
        elif name in CAST_OPS:
            self._record_as(Tensor.to, operation.tensors[0], (), operation.results[0])
        else:
            return False
        return True

    def _record_as(self, func: Callable[..., Tensor], tensor: Tensor, args: tuple[object, ...], result: Tensor) -> None:
        traits = get_op_traits(func)
        self.record(Operation(func, traits, (tensor, *args), {}, [tensor], [self.get_kind(tensor)], [result]))

    def _tag_without_history(self, results: list[Tensor], kind: TensorKind | None) -> None:
        """Tag `results` with no `op`. Integers computed from activations, as by `argmax`, are always `IDS`."""
        for result in results:
            if result.dtype in INTEGER_DTYPES and kind != CONSTANT:
                self.attach_node(result, IDS).is_derived_from_floats = True
            elif is_compiling() and (kind != CONSTANT or not result.ndim):
                continue
            elif kind is not ACTIVATION:
                self.attach_node(result, kind)
            elif hasattr(result, self.tag):
                delattr(result, self.tag)

    def _record_loss(self, operation: Operation, overwritten: Tensor | None) -> None:
        operands = []
        for index, tensor in enumerate(operation.tensors):
            node = self.get_node(tensor)
            if operation.kinds[index] == LOSS:
                operands.append(Operand(node, values=None))
            elif not is_compiling() and tensor.numel() > self.max_mask_numel:
                self._tag_without_history(operation.results, ACTIVATION)
                return
            else:
                operands.append(self._make_value_operand(node, tensor if index or overwritten is None else overwritten))
            if node is not None and not is_compiling():
                node.was_used = True

        op = make_recorded_op(operation, operands)
        result = operation.results[0]
        if is_compiling():
            self._record_dynamic_floats(op, result.device)
        if is_compiling() and operation.tensors[0].ndim and not result.ndim and result.is_floating_point():
            op.actual_sum = detach_copy(result)
            self.register_record(op)
        self.loss_ops.add([self.attach_node(output, LOSS, op, index) for index, output in enumerate(operation.results)])

    def _record_dynamic_floats(self, op: RecordedOp, device: torch.device) -> None:
        """Store each dynamic float of `op`, such as a scheduled weight, in a tensor."""
        values: list[Any] = find_instances(float, (*op.args, *op.kwargs.values()))
        for index, value in enumerate(values):
            if torch_internals.is_dynamic(value):
                # The compiler keeps a float dynamic in arithmetic, but not in a factory such as `torch.full`.
                values[index] = DynamicFloat(torch.ones((), dtype=torch.float32, device=device) * value)
                self.register_record(values[index])
        op.args, op.kwargs = replace_instances(float, op.args, op.kwargs, values)

    def _record_data(self, operation: Operation) -> None:
        """Record an operation on ids or masks."""
        name = operation.traits.name
        tensors = operation.tensors
        result = operation.results[0]
        if is_compiling() and not result.ndim:  # such as a counter, which outlives the step
            return
        if name == "__setitem__" and self.get_node(result) is None:  # a buffer that outlives the step
            return
        if name in WRITE_OPS and not _writes_data(operation):
            self._record_fill(operation)
        elif name == "__getitem__" and IDS in operation.kinds[1:] and self.get_node(tensors[0]) is None:
            self._record_pointwise(operation, tensors[1:])  # a table lookup preserves the position of each id
        elif operation.traits.is_pointwise and not _is_where_on_ids(operation):
            self._record_pointwise(operation, tensors)
        elif _is_quantization(operation) or self._is_sampling(operation):
            self._tag_without_history(operation.results, ACTIVATION)
        else:
            self._record_move(operation)

    def _is_sampling(self, operation: Operation) -> bool:
        """Detect float-derived ids that index other such ids. Their provenance is long and never reaches the batch."""
        is_indexing = operation.traits.name in ("gather", "__getitem__") and len(operation.tensors) > 1
        return is_indexing and all(
            self.get_or_create_node(tensor).is_derived_from_floats for tensor in operation.tensors
        )

    def _record_fill(self, operation: Operation) -> None:
        """Record the write of a constant, which preserves the positions of the ids that it overwrites."""
        result = operation.results[0]
        if operation.kinds[0] == CONSTANT and operation.traits.name == "__setitem__":
            # The buffer is filled with Python values, which may come from the batch.
            self.attach_node(result, IDS if result.dtype in INTEGER_DTYPES else DATA)
        else:
            self._record_pointwise(operation, operation.tensors[:1])

    def _record_pointwise(self, operation: Operation, tensors: list[Tensor]) -> None:
        """Link the result to one operand of the same shape, preferring ids: in `ids * mask`, to `ids`."""
        result = operation.results[0]
        source = None
        for tensor in tensors:
            if self.get_kind(tensor) != CONSTANT and tensor.shape == result.shape:
                node = self.get_or_create_node(tensor)
                if source is None or (source.kind != IDS and node.kind == IDS):
                    source = node
        is_ids = result.dtype in INTEGER_DTYPES and (IDS in operation.kinds or tensors[0].is_floating_point())
        node = self.attach_node(result, IDS if is_ids else DATA)
        if source is not None:
            node.pointwise_source = source
            node.is_derived_from_floats = source.is_derived_from_floats
        else:
            node.is_broadcast = True

    def _record_move(self, operation: Operation) -> None:
        """Record an operation that moves elements, such as a slice, a reshape or a concatenation."""
        operands = []
        is_derived_from_floats = False
        for tensor, is_moved in zip(operation.tensors, _get_moved_flags(operation), strict=True):
            node = self.get_or_create_node(tensor)
            operands.append(Operand(node, values=None) if is_moved else self._make_value_operand(node, tensor))
            is_derived_from_floats = is_derived_from_floats or (is_moved and node.is_derived_from_floats)
        if _may_reorder_rows(operation):
            self.reorders_rows = True

        op = make_recorded_op(operation, operands)
        for index, result in enumerate(operation.results):
            is_ids = result.dtype in INTEGER_DTYPES and IDS in operation.kinds
            self.attach_node(result, IDS if is_ids else DATA, op, index).is_derived_from_floats = is_derived_from_floats

    def _make_value_operand(self, node: Node | None, tensor: Tensor) -> Operand:
        operand = Operand(node, values=detach_copy(tensor))
        self.register_record(operand)
        return operand


def _writes_data(operation: Operation) -> bool:
    """Return whether one of the `WRITE_OPS` writes a tensor that is derived from the batch."""
    value = [*operation.args, *operation.kwargs.values()][-1]
    return value is operation.tensors[-1] and len(operation.tensors) > 1 and operation.kinds[-1] != CONSTANT


def _is_where_on_ids(operation: Operation) -> bool:
    return operation.traits.name == "where" and operation.kinds[1:] == [IDS, IDS]


def _is_quantization(operation: Operation) -> bool:
    """Return whether integers are computed from floats, as by `argmin`, which does not preserve positions."""
    return operation.tensors[0].is_floating_point() and not operation.results[0].is_floating_point()


def _get_moved_flags(operation: Operation) -> list[bool]:
    """Return, for each tensor, whether its elements appear in the result. The others are indices or masks."""
    tensor_count = len(operation.tensors)
    if _is_where_on_ids(operation):
        return [False, True, True]
    if operation.traits.name in WRITE_OPS:
        return [index in (0, tensor_count - 1) for index in range(tensor_count)]
    first_argument = [*operation.args, *operation.kwargs.values()][:1]
    moved_count = max(1, len(find_instances(Tensor, first_argument)))
    return [index < moved_count for index in range(tensor_count)]


def _may_reorder_rows(operation: Operation) -> bool:
    name = operation.traits.name
    if name in ("__getitem__", "index_select") and len(operation.tensors) > 1:
        index = operation.tensors[-1]
        return index.ndim == 1 and index.dtype in INTEGER_DTYPES
    return name == "flip"
