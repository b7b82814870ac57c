"""The torch function mode that passes each operation of a step to the tracer and the loss detectors.

Everything that it calls under torch.compile must be traceable, and must not branch on tensor values or on the records
of earlier calls.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType
from typing import Any, Literal, NamedTuple, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode, handle_torch_function

from ppl_metrics import scoring
from ppl_metrics.tracing.graph import (
    ACTIVATION,
    DATA,
    FACTORY_OPS,
    IDS,
    LOSS,
    Operation,
    OpTraits,
    detach_copy,
    find_instances,
    get_op_traits,
)
from ppl_metrics.tracing.loss_calls import LOSS_ARGUMENT_PARSERS, LossCallRecorder
from ppl_metrics.tracing.manual_losses import MANUAL_LOSS_ENTRY_OPS, ManualLossDetector
from ppl_metrics.utilities import torch_internals, transfer

_MEMORY_EXPOSING_OPS = frozenset({"data_ptr", "untyped_storage", "numpy", "__array__", "__dlpack__"})
_SPLIT_OPS = ("chunk", "split", "tensor_split", "unbind")
_LOSS_READ_OPS = ("backward", "item", "__float__")
_LOSS_EXPORT_OPS = ("tolist", "numpy", "__array__")
_METADATA_OPS = frozenset({"__get__", "__len__", "dim", "size", "numel", "stride"})
# Operations that must be recorded even if all their inputs are activations.
_ALWAYS_RECORDED_OPS = frozenset({"backward", "new", *scoring.TRACED_FUNCTIONS} | FACTORY_OPS | MANUAL_LOSS_ENTRY_OPS)
# Operations by which most steps turn their labels into targets. `Tracer.record_layout_op` records them cheaply.
_LAYOUT_OPS = frozenset(
    {"__getitem__", "view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "t", "pad"}
    | {"contiguous", "to", "long"}
)
_SAMPLE_SIZE = 64

_OpCategory = Literal["metadata", "loss call", "always recorded", "layout", "other"]


class _StorageSample(NamedTuple):
    """Evenly spaced values from a tensor's storage."""

    offset: int
    stride: int
    values: Tensor


class OverwriteDetector:
    """Detects kernels that overwrite their input, as Liger's and flash-attention's losses do with the logits.

    It samples each tensor that is exposed to untraceable code, before that code runs.
    """

    def __init__(self) -> None:
        self._samples: dict[StorageWeakRef, _StorageSample] = {}

    @property
    def has_untraceable_kernel(self) -> bool:
        return bool(self._samples)

    def record_operation(self, traits: OpTraits, args: tuple[object, ...]) -> None:
        if traits.name not in _MEMORY_EXPOSING_OPS and not torch_internals.is_in_autograd_function():
            return
        tensor = args[0] if args else None
        if type(tensor) is not Tensor or not _could_be_logits(tensor):
            return
        may_be_written = traits.name in _MEMORY_EXPOSING_OPS or traits.is_in_place or tensor.grad_fn is not None
        storage = StorageWeakRef(tensor.untyped_storage())
        if may_be_written and storage not in self._samples:
            offset = int(tensor.storage_offset())
            stride = max(1, tensor.numel() // _SAMPLE_SIZE)
            values = tensor.detach().as_strided((min(_SAMPLE_SIZE, tensor.numel()),), (stride,), offset)
            self._samples[storage] = _StorageSample(offset, stride, values.clone())

    def get_value_samples(self, tensor: Tensor) -> list[Tensor]:
        """Return the sampled values and their current values, or an empty list if `tensor` was not sampled."""
        if not self._samples or type(tensor) is not Tensor:
            return []
        sample = self._samples.get(StorageWeakRef(tensor.untyped_storage()))
        if sample is None:
            return []
        return [sample.values, tensor.detach().as_strided(sample.values.shape, (sample.stride,), sample.offset)]


def _could_be_logits(tensor: Tensor) -> bool:
    if tensor.ndim < 2 or not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return torch.func.debug_unwrap(tensor) is tensor and tensor.is_contiguous()


class LossTracingMode(TorchFunctionMode):
    """Records the operations of one step. An exception in eager recording is stored and never reaches the step."""

    def __init__(self, recorder: LossCallRecorder, overwrite_detector: OverwriteDetector | None) -> None:
        super().__init__()
        self.recorder = recorder
        self.tracer = recorder.tracer
        self.manual_losses = ManualLossDetector(recorder)
        self.overwrite_detector = overwrite_detector

    @override
    @torch_internals.skip_dynamo_frame
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return self._run_compiled(func, args, kwargs)
        traits, category, may_write = _classify_op(func)
        if type(func) is FunctionType and (modified := _find_modified_copy(func, inspect.currentframe())) is not None:
            return modified(*args, **kwargs)

        overwritten = None
        if may_write or self.overwrite_detector is not None or self.tracer.compiled_outputs.last is not None:
            overwritten = self.recorder.call_suppressing_errors(self._prepare_operation, traits, args)
        result = func(*args, **kwargs)

        if not isinstance(result, Tensor):
            if category == "metadata":
                return result
        elif category == "metadata" and torch_internals.is_compiler_running():
            return result  # the compiler evaluates an input's `.T`, and its guards must find no tag there
        elif category == "loss call":
            self.recorder.call_suppressing_errors(self._record_loss_call, func, args, kwargs, result)
            return result
        elif category != "always recorded" and not self.manual_losses.is_tracking:
            # Most operations map untagged tensors to an activation, and need no record.
            tag = self.tracer.tag
            if result.is_floating_point() and not (_has_tag(args, tag) or (kwargs and _has_tag(kwargs.values(), tag))):
                return result
            if category == "layout" and self.tracer.record_layout_op(func, traits, args, kwargs, result):
                return result
        self.recorder.call_suppressing_errors(self._record, func, traits, args, kwargs, result, overwritten)
        return result

    def _run_compiled(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if _is_exporting() or torch_internals.is_tracing_subgraph() or _is_in_checkpoint():
            return func(*args, **kwargs)
        self.recorder.has_compiled_code = True
        # Dynamo interprets this code for every operation of the model, so plain activations must return early.
        if _is_always_recorded(func) or not _are_activations((*args, *kwargs.values()), self.tracer.tag):
            overwritten = self._copy_loss_buffer(get_op_traits(func), args)
            result = func(*args, **kwargs)
        else:
            overwritten, result = None, func(*args, **kwargs)
            if not isinstance(result, Tensor) or result.dtype.is_floating_point:
                return result
        traits = get_op_traits(func)
        tensors = find_instances(Tensor, (*args, *kwargs.values()))
        with torch_internals.disable_torch_function():
            if isinstance(result, (tuple, list)):
                is_traced_split = traits.name in _SPLIT_OPS and self.tracer.get_node(tensors[0]) is not None
                if not is_traced_split and traits.name not in scoring.TRACED_COMPILED_FUNCTIONS:
                    return result
                # torch.compile cannot tag a tensor that was returned in a tuple, but it can tag a view of it.
                result = tuple([output.view_as(output) for output in result])
            self._record_embedding(traits, tensors)
            self._record(func, traits, args, kwargs, result, overwritten)
        return result

    def _prepare_operation(self, traits: OpTraits, args: tuple[object, ...]) -> Tensor | None:
        """Save the values that the operation may overwrite, and return the result of `_copy_loss_buffer`."""
        if transfer.is_capturing():
            return None
        if self.tracer.compiled_outputs.last is not None:
            self.tracer.clone_compiled_outputs()
        if self.overwrite_detector is not None:
            self.overwrite_detector.record_operation(traits, args)
        return self._copy_loss_buffer(traits, args)

    def _copy_loss_buffer(self, traits: OpTraits, args: tuple[object, ...]) -> Tensor | None:
        """Return a copy of the buffer into which an in-place operation is about to write losses, or None."""
        if not traits.is_in_place or not args or not isinstance(args[0], Tensor):
            return None
        kinds = [self.tracer.get_kind(tensor) for tensor in find_instances(Tensor, args)]
        return detach_copy(args[0]) if kinds[0] != LOSS and LOSS in kinds else None

    def _record(
        self, func: Any, traits: OpTraits, args: Any, kwargs: Any, result: Any, overwritten: Tensor | None
    ) -> None:
        name = traits.name
        tensors = find_instances(Tensor, (*args, *kwargs.values()))
        results = find_instances(Tensor, [args[0] if name == "__setitem__" else result])
        if len(results) == 0:  # such as `item`, or a proxy of torch.fx
            self._record_use(name, find_instances(Tensor, args[:1]))
        elif func in LOSS_ARGUMENT_PARSERS:
            self._record_loss_call(func, args, kwargs, result)
        elif not is_compiling() and transfer.is_capturing():  # any copy would become a part of the user's graph
            if name in scoring.TRACED_FUNCTIONS or LOSS in map(self.tracer.get_kind, tensors):
                self.recorder.error_message = transfer.CAPTURE_MESSAGE
        elif name in (scoring.TRACED_COMPILED_FUNCTIONS if is_compiling() else scoring.TRACED_FUNCTIONS):
            self.manual_losses.record_package_function(name, args, results[0])
        elif "." not in name:  # a dotted name comes from compiled code, which was recorded at compile time
            if name == "softmax":
                self.recorder.has_softmax = True
            kinds = [self.tracer.get_kind(tensor) for tensor in tensors]
            operation = Operation(func, traits, args, kwargs, tensors, kinds, results)
            if _is_activation_masking(operation):
                self.recorder.has_masked_activations = True
            if not self.manual_losses.record_operation(operation):
                self.tracer.record(operation, overwritten)

    def _record_loss_call(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        arguments = LOSS_ARGUMENT_PARSERS[func](*args, **kwargs)
        if not is_compiling() and transfer.is_capturing():
            self.recorder.error_message = transfer.CAPTURE_MESSAGE
        elif arguments.target.is_floating_point():
            self.manual_losses.record_soft_targets(arguments, result)
        elif func is F.nll_loss:
            self.manual_losses.record_nll_loss(arguments, result)
        else:
            self.recorder.add(self.recorder.score(arguments), result)

    def _record_use(self, name: str, tensors: list[Tensor]) -> None:
        if name not in _LOSS_READ_OPS and name not in _LOSS_EXPORT_OPS:
            return
        for tensor in tensors:
            node = self.tracer.get_node(tensor)
            if name == "backward":
                self.recorder.backward_roots.add(node)
            if node is not None:
                node.was_used = True
                node.was_exported = name in _LOSS_EXPORT_OPS

    def _record_embedding(self, traits: OpTraits, tensors: list[Tensor]) -> None:
        """Record embedding lookups. Module hooks are off in compiled code, so only these can reveal a teacher."""
        if traits.name in ("embedding", "__getitem__") and IDS in [self.tracer.get_kind(tensor) for tensor in tensors]:
            for tensor in tensors:
                if isinstance(tensor, nn.Parameter):
                    self.recorder.compiled_embeddings.add((tensor.shape[0], tensor.requires_grad))


def _is_activation_masking(operation: Operation) -> bool:
    kinds = operation.kinds
    if ACTIVATION not in kinds or DATA not in kinds or LOSS in kinds:
        return False
    preserves_positions = operation.traits.is_pointwise or operation.traits.name == "__setitem__"
    return preserves_positions and operation.results[0].ndim > 1


@torch_internals.evaluate_at_trace_time
def _is_always_recorded(func: Callable[..., Any]) -> bool:
    traits, category, _ = _classify_op(func)
    return category in ("loss call", "always recorded") or "." in traits.name


def _are_activations(values: tuple[object, ...], tag: str) -> bool:
    """Return whether every tensor that `find_instances` would find in `values` is floating point and has no `tag`."""
    for value in values:
        if isinstance(value, Tensor):
            if not value.dtype.is_floating_point or hasattr(value, tag):
                return False
        elif isinstance(value, (tuple, list)) and not _are_activations(tuple(value), tag):
            return False
    return True


def _has_tag(values: Iterable[object], tag: str) -> bool:
    """Return whether any tensor that `find_instances` would find in `values` has the attribute `tag`."""
    for value in values:
        if isinstance(value, Tensor):
            if hasattr(value, tag):
                return True
        elif isinstance(value, (tuple, list)):
            for item in value:
                if isinstance(item, Tensor) and hasattr(item, tag):
                    return True
    return False


@functools.lru_cache(4096)
def _classify_op(func: Callable[..., Any]) -> tuple[OpTraits, _OpCategory, bool]:
    """Return the traits of `func`, its category, and whether it may write to the memory of an argument."""
    traits = get_op_traits(func)
    category: _OpCategory = "other"
    if func in LOSS_ARGUMENT_PARSERS:
        category = "loss call"
    elif traits.name in _ALWAYS_RECORDED_OPS:
        category = "always recorded"
    elif traits.name in _METADATA_OPS:
        category = "metadata"
    elif traits.name in _LAYOUT_OPS:
        category = "layout"
    return traits, category, traits.is_in_place or traits.name in _MEMORY_EXPOSING_OPS


def _find_modified_copy(func: FunctionType, frame: FrameType | None) -> Callable[..., Any] | None:
    """Return the calling function if it is a user's modified copy of the torch function `func`.

    Such a copy still passes the original to `handle_torch_function`, so any mode would run the original instead.
    """
    dispatcher = frame and frame.f_back
    if dispatcher is None or dispatcher.f_code is not handle_torch_function.__code__:
        return None
    caller = dispatcher.f_back
    if caller is None or caller.f_code is func.__code__ or caller.f_globals.get("__name__", "").startswith("torch."):
        return None
    function: Callable[..., Any] | None = caller.f_globals.get(caller.f_code.co_name)
    return function if getattr(function, "__code__", None) is caller.f_code else None


@torch_internals.evaluate_at_trace_time
def _is_exporting() -> bool:
    """Evaluate outside the trace, in which torch 2.11 reports an export for all compiled code."""
    return torch.compiler.is_exporting()


@torch_internals.evaluate_at_trace_time
def _is_in_checkpoint() -> bool:
    """Detect activation checkpointing, whose recomputation is not traced and must use the same graph."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
