"""The data structures of a trace, and the traits of torch operations. See `tracer.py` for an example.

Only a few traits are needed in advance, because the analysis replays each operation to determine its effect.

A tensor that compiled code passes to one of these constructors becomes an output of the compiled graph, so the
constructors receive no tensor other than the copies that they store.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final, Literal, NamedTuple, override

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ppl_metrics.utilities import torch_internals

TensorKind = Literal["constant", "ids", "data", "frozen", "loss"]
ACTIVATION: Final = None  # any tensor without a node: an activation or a parameter
CONSTANT: Final = "constant"  # derived only from `FACTORY_OPS`, such as `arange` and `zeros`
IDS: Final = "ids"  # integers from the batch or from an untraced source, except attention masks and position ids
DATA: Final = "data"  # any other tensor that is derived only from the batch, such as a mask
FROZEN: Final = "frozen"  # the output of a module that is not being trained
LOSS: Final = "loss"  # derived from the result of a loss call

# Operations that create a tensor from a shape alone.
FACTORY_OPS = frozenset(
    {"arange", "eye", "zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"}
    | {"zeros_like", "ones_like", "full_like", "empty_like"}
)
# Operations that return the values of their first argument, possibly with another dtype or device.
CAST_OPS = frozenset(
    {"to", "type", "type_as", "as_tensor", "cpu", "cuda", "contiguous", "detach", "detach_", "data", "requires_grad_"}
    | {"bool", "byte", "short", "int", "long", "half", "bfloat16", "float", "double"}
)
# Operations that write their last argument into some elements of their first.
WRITE_OPS = frozenset(
    {"__setitem__", "copy_", "scatter", "scatter_", "masked_scatter", "masked_scatter_"}
    | {"index_put", "index_put_", "index_copy", "index_copy_", "index_fill", "index_fill_"}
)

_UNTAGGED_POINTWISE_OPS = CAST_OPS | {"floor_divide", "bucketize", "isin"}
_NON_POINTWISE_OPERATORS = ("__getitem__", "__setitem__", "__matmul__", "__rmatmul__", "__reversed__", "__get__")
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__iand__")
_DATA_PROPERTY = Tensor.data.__get__  # type: ignore[attr-defined]
_SEQUENCE_TYPES = (list, tuple)

_traits_by_name: dict[str, tuple[str, bool, bool, bool]] = {}


class OpTraits(NamedTuple):
    """The static properties of one torch function."""

    name: str
    is_pointwise: bool  # each element keeps its position
    is_in_place: bool
    is_replayable: bool  # a built-in operator that runs no collective and draws no random numbers


class Operation(NamedTuple):
    """A torch call that has just returned. It references activations, so it must not be stored."""

    func: Callable[..., Any]
    traits: OpTraits
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]  # the tensor arguments
    kinds: list[TensorKind | None]  # one for each of `tensors`
    results: list[Tensor]


def get_op_traits(func: Callable[..., Any]) -> OpTraits:
    return OpTraits(*_compute_traits(func))


@torch_internals.evaluate_at_trace_time
def _compute_traits(func: Callable[..., Any]) -> tuple[str, bool, bool, bool]:
    """Return the `OpTraits` fields as a plain tuple, because torch.compile rejects a NamedTuple as a constant."""
    name = "data" if func == _DATA_PROPERTY else getattr(func, "__name__", "")
    if name in _traits_by_name:
        return _traits_by_name[name]

    if name.startswith("__"):
        traits = OpTraits(name, name not in _NON_POINTWISE_OPERATORS, name in _IN_PLACE_OPERATORS, is_replayable=True)
    elif name in CAST_OPS:
        traits = OpTraits(name, is_pointwise=True, is_in_place=False, is_replayable=True)
    else:
        tags = _get_aten_tags(name)
        out_of_place_tags = _get_aten_tags(name.removesuffix("_")) or ()
        traits = OpTraits(
            name,
            is_pointwise=name in _UNTAGGED_POINTWISE_OPS or torch.Tag.pointwise in out_of_place_tags,
            is_in_place=name.endswith("_"),
            is_replayable=tags is not None and torch.Tag.nondeterministic_seeded not in tags,
        )
    _traits_by_name[name] = (*traits,)
    return _traits_by_name[name]


def _get_aten_tags(name: str) -> set[torch.Tag] | None:
    """Return the tags of all overloads of the ATen operator `name`, or None if there is no such operator."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if packet is None:
        return None
    return {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}


def find_instances[Item](item_type: type[Item], values: Iterable[object]) -> list[Item]:
    """Return the instances of `item_type` in `values` and in the lists and tuples directly inside it."""
    instances = []
    for value in values:
        if isinstance(value, item_type):
            instances.append(value)
        elif isinstance(value, _SEQUENCE_TYPES):
            for item in value:
                if isinstance(item, item_type):
                    instances.append(item)
    return instances


def replace_instances(
    item_type: type, args: Any, kwargs: dict[str, Any], items: list[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments with `items` substituted, in order, for the results of `find_instances`."""
    values = [*args, *kwargs.values()]
    remaining = items[::-1]
    for index, value in enumerate(values):
        if not remaining:
            break
        if isinstance(value, item_type):
            values[index] = remaining.pop()
        elif isinstance(value, _SEQUENCE_TYPES):
            replaced = [remaining.pop() if isinstance(item, item_type) else item for item in value]
            values[index] = replaced if isinstance(value, list) else tuple(replaced)
    if not kwargs:
        return values, kwargs
    return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))


def concat_flat(tensors: list[Tensor]) -> Tensor:
    """Flatten the tensors and concatenate them."""
    if len(tensors) == 1 and tensors[0].ndim == 1:
        return tensors[0]
    return torch.cat([tensor.flatten() for tensor in tensors])


def detach_copy(tensor: Tensor) -> Tensor:
    """Return a detached copy, which later in-place operations cannot modify."""
    return tensor.detach().clone()


@dataclass(eq=False, slots=True)
class Node:
    """The metadata of one version of a tensor. An in-place operation gives the tensor a new node."""

    step_token: object
    kind: TensorKind
    shape: torch.Size
    dtype: torch.dtype
    has_gradient: bool
    op: "RecordedOp | None" = None  # the operation that produced the tensor
    index: int = 0  # into the results of `op`
    pointwise_source: "Node | None" = None  # the input of a pointwise operation, which needs no `op`
    is_derived_from_floats: bool = False  # integers computed from floats: quantizer codes or sampled tokens
    is_broadcast: bool = False  # computed from smaller tensors, as by a lookup of rows, so it has no `pointwise_source`
    was_used: bool = False  # for a loss: it was an operand, or the step read its value
    was_exported: bool = False  # for a loss: the step converted it to a list or a NumPy array

    @override
    def __reduce__(self) -> tuple[object, ...]:
        """Reduce to an empty dict, so that pickling or copying a tagged tensor does not include the trace."""
        return OrderedDict, ()


@dataclass(eq=False)
class Operand:
    """A tensor argument of a recorded operation. A mask or an index stores a copy of its `values` for the replay."""

    node: Node | None
    values: Tensor | None


@dataclass(eq=False)
class _SliceBounds:
    """The fields of a slice. A `slice` that escapes compiled code specializes the graph on each dynamic length."""

    start_stop_step: tuple[int | None, int | None, int | None]


@dataclass(eq=False)
class DynamicFloat:
    """A float argument that varies. A float that escapes compiled code specializes the graph on each of its values."""

    value: Tensor


@dataclass(eq=False)
class RecordedOp:
    """An operation in the trace, with an `Operand` substituted for each tensor argument."""

    func: Callable[..., Any] | str  # in compiled code, the name of a `Tensor` method that is written in Python
    traits: OpTraits
    args: list[Any]
    kwargs: dict[str, Any]
    operands: list[Operand]
    has_slice_bounds: bool
    actual_sum: Tensor | None = None  # in compiled code only, to verify that the trace missed no operation

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """Replay the operation with `tensors` as its operands, and return its results."""
        if not self.traits.is_replayable:
            raise RuntimeError(f"The operation `{self.traits.name}` cannot be replayed.")
        args, kwargs = replace_instances(Operand, self.args, self.kwargs, tensors)
        if self.has_slice_bounds:
            slices = [slice(*bounds.start_stop_step) for bounds in find_instances(_SliceBounds, args)]
            args, _ = replace_instances(_SliceBounds, args, {}, slices)
        if floats := find_instances(DynamicFloat, (*args, *kwargs.values())):
            args, kwargs = replace_instances(DynamicFloat, args, kwargs, [item.value.item() for item in floats])
        # The replayed tensors may have different strides from the original ones, so `view` could fail.
        func = Tensor.reshape if self.traits.name == "view" else self.func
        result = (getattr(Tensor, func) if isinstance(func, str) else func)(*args, **kwargs)
        if result is None:  # `__setitem__`
            return [tensors[0]]
        return find_instances(Tensor, [result])


def make_recorded_op(operation: Operation, operands: list[Operand]) -> RecordedOp:
    args, kwargs = replace_instances(Tensor, operation.args, operation.kwargs, operands)
    slices = find_instances(slice, args) if is_compiling() else []
    has_slice_bounds = len(slices) > 0  # `bool(slices)` would make torch.compile specialize on the lengths in the list
    if has_slice_bounds:
        bounds = [_SliceBounds((key.start, key.stop, key.step)) for key in slices]
        args, _ = replace_instances(slice, args, {}, bounds)
    method_name = _get_python_method_name(operation.func) if is_compiling() else ""
    return RecordedOp(method_name or operation.func, operation.traits, args, kwargs, operands, has_slice_bounds)


@torch_internals.evaluate_at_trace_time
def _get_python_method_name(func: Callable[..., Any]) -> str:
    """Return the name of a method such as `Tensor.__pow__`, or "". torch.compile fails if one escapes from a graph."""
    return next((name for name, method in vars(Tensor).items() if method is func), "")


class LinkedList[Item]:
    """An append-only list. Compiled code that appends to a Python list is recompiled for each list length."""

    last: "_Link | None" = None

    def add(self, item: Item) -> None:
        self.last = _Link(item, self.last)

    def to_list(self) -> list[Item]:
        items = []
        link = self.last
        while link is not None:
            items.append(link.item)
            link = link.previous
        return items[::-1]


class _Link:
    """One item of a `LinkedList`, with a reference to the previous link."""

    def __init__(self, item: Any, previous: "_Link | None") -> None:
        self.item = item
        self.previous = previous
