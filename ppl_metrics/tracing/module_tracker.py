"""Tracks the module call stack, to decide where tracing can pause and which modules are frozen teachers.

A torch function mode adds a Python call to every operation, so tracing pauses in modules that cannot compute a token
loss. Only the module structure decides this: a pause learned from earlier steps would miss a loss that appears later.
"""

import functools
import inspect
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppl_metrics.data.batch import iterate_leaves
from ppl_metrics.tracing.fused_losses import FusedLossDetector
from ppl_metrics.tracing.graph import ACTIVATION, FROZEN, IDS, LOSS, TensorKind
from ppl_metrics.tracing.hooks import TracingHooks
from ppl_metrics.tracing.loss_calls import COMPILED_CALL_SITE, LossCall
from ppl_metrics.tracing.mode import LossTracingMode
from ppl_metrics.utilities import torch_internals, transfer

# Any torch function mode disables the fast path of these layers, which changes their outputs at padded positions.
_FAST_PATH_FORWARDS = (nn.TransformerEncoder.forward, nn.TransformerEncoderLayer.forward, nn.MultiheadAttention.forward)

_module_infos: dict[int, "ModuleInfo"] = {}  # by `id(module)`, while the module is alive
_scan_ids = itertools.count()


@dataclass(eq=False)
class ModuleInfo:
    """Information about one module. All meters share it, so that validation can use what training observed."""

    module: "weakref.ref[nn.Module] | None" = None
    is_loss_free: bool = False
    is_block: bool = False  # a repeated layer, which computes no loss unless it receives ids
    is_trainable: bool | None = None  # any parameter has `requires_grad`; None if there are no parameters
    had_gradient: bool | None = None  # an output required a gradient in training; None if not run in training
    has_teacher: bool = False  # for a root module: a training step excluded a teacher's loss call
    scan_id: int = -1  # the scan that last read `requires_grad`
    submodules: Container[nn.Module] = ()  # for a root module

    def shares_submodule(self, other: nn.Module) -> bool:
        """Return whether `other` is, contains or wraps a part of this module. A miss reads the submodules again."""
        if other in self.submodules or any(submodule in self.submodules for submodule in other.modules()):
            return True
        module = None if self.module is None else self.module()
        self.submodules = weakref.WeakSet(() if module is None else module.modules())
        return any(submodule in self.submodules for submodule in other.modules())


def create_scan_id() -> int:
    """Return a new scan id, so that `requires_grad` is read again: the user may have changed it between runs."""
    return next(_scan_ids)


def get_module_info(module: nn.Module, scan_id: int) -> ModuleInfo:
    """Return the info of `module`, reading `requires_grad` of it and its submodules once per `scan_id`.

    Call this for the root module first, outside its forward pass, in which FSDP makes frozen parameters look trainable.
    """
    module_info = _module_infos.get(id(module))
    if module_info is None:
        reference = weakref.ref(module, functools.partial(_module_infos.pop, id(module)))
        module_info = _module_infos[id(module)] = ModuleInfo(reference, is_loss_free=_is_loss_free(module))
    if module_info.scan_id < scan_id:
        module_info.scan_id = scan_id
        _scan_module(module, module_info)
    return module_info


def has_teacher(model: nn.Module) -> bool:
    return id(model) in _module_infos and _module_infos[id(model)].has_teacher


def _scan_module(module: nn.Module, module_info: ModuleInfo) -> None:
    requires_grad_flags = [parameter.requires_grad for parameter in module.parameters(recurse=False)]
    type_counts = Counter(type(child) for child in module.children())
    for child in module.children():
        child_info = get_module_info(child, module_info.scan_id)
        if child_info.is_trainable is not None:
            requires_grad_flags.append(child_info.is_trainable)
        is_repeated = isinstance(module, nn.Sequential | nn.ModuleDict) and type_counts[type(child)] > 1
        if is_repeated or isinstance(module, nn.ModuleList):
            child_info.is_block = True
    module_info.is_trainable = any(requires_grad_flags) if requires_grad_flags else None


def _is_loss_free(module: nn.Module) -> bool:
    """Return whether `module` is a fast-path layer or a Hugging Face model without a head."""
    forward = inspect.getattr_static(type(module), "forward")
    if forward in _FAST_PATH_FORWARDS:
        return True
    is_hugging_face = hasattr(type(module), "base_model_prefix") and forward.__module__.startswith("transformers.")
    return is_hugging_face and "labels" not in inspect.signature(forward).parameters


class TeacherDetector:
    """Determines, for one step, which loss calls received the logits of a teacher model.

    In a training step, a teacher's logits have no gradient. In other steps no tensor has one, so the modules decide. A
    module is frozen if it never had a gradient in training or, if never run in training, if its parameters are frozen
    or it is outside the model. A frozen module is a teacher only if a student also runs, because an evaluated model is
    often entirely frozen.
    """

    def __init__(self, model_info: ModuleInfo) -> None:
        self._model_info = model_info
        self._was_trained = False  # an earlier training step ran one of this step's modules
        self._is_grad_enabled = torch.is_grad_enabled()
        self._output_has_gradient: dict[ModuleInfo, bool] = {}
        # Module outputs by shape. Student outputs are identified by `id`, because wrappers return the same tensor.
        self._frozen_shapes: set[torch.Size] = set()
        self._student_outputs: defaultdict[torch.Size, set[int]] = defaultdict(set)
        # A frozen language model that receives an activation may be part of the student, as in prefix tuning.
        self._may_belong_to_student = False
        # FSDP makes each parameter a view of one flat tensor, so even a frozen module's output has a gradient.
        self._has_flat_parameters = False

    # During the step

    @property
    def has_spurious_gradients(self) -> bool:
        """Whether the outputs of frozen modules require gradients that update no parameter."""
        return self._has_flat_parameters and not self._may_belong_to_student

    def enter(
        self, module: nn.Module, module_info: ModuleInfo, arguments: tuple[object, ...], kinds: set[TensorKind | None]
    ) -> bool:
        """Record a module that is about to run on tensors of `kinds`, and return whether it is frozen."""
        if module_info.is_trainable is False and torch.is_grad_enabled():
            parameter = next(module.parameters(), None)
            self._has_flat_parameters |= parameter is not None and not isinstance(parameter, nn.Parameter)
        if module_info.had_gradient is not None:
            self._was_trained = True
            return not module_info.had_gradient
        if module_info.is_trainable is None or self._is_student(module, module_info):
            return False

        if ACTIVATION not in kinds and not any(_may_hold_activations(leaf) for _, leaf in iterate_leaves(arguments)):
            return True
        if IDS not in kinds:  # a layer of the model that produced the activations
            return False
        self._may_belong_to_student = True
        for tensor in _find_tensors(arguments):  # its input embeddings are not a student's logits
            self._student_outputs.pop(tensor.shape, None)
        return True

    def _is_student(self, module: nn.Module, module_info: ModuleInfo) -> bool:
        """Return whether `module`, which has parameters and was never run in training, is a part of the student."""
        model_info = self._model_info
        if model_info.is_trainable is None:  # the model is unknown, or has no parameters
            return bool(module_info.is_trainable)
        return (module_info.is_trainable or not model_info.is_trainable) and model_info.shares_submodule(module)

    def record_trained_module(self, info: ModuleInfo, output: Tensor) -> bool:
        """Record a module that is not frozen if its `output` has a gradient, in which case `leave` is not needed."""
        if not self._is_grad_enabled or not output.requires_grad:
            return False
        if info.is_trainable is not None:
            self._output_has_gradient[info] = True
        return True

    def leave(
        self, info: ModuleInfo, outputs: list[Tensor], activations: list[Tensor], is_frozen: bool, has_ids: bool
    ) -> None:
        if info.is_trainable is None:
            return
        if self._is_grad_enabled and outputs:
            has_gradient = any(tensor.requires_grad for tensor in outputs) or torch_internals.is_in_autograd_function()
            if is_frozen and self.has_spurious_gradients:
                has_gradient = False
            self._output_has_gradient[info] = has_gradient or self._output_has_gradient.get(info, False)
        for tensor in activations:
            if is_frozen:
                self._frozen_shapes.add(tensor.shape)
            elif info.is_trainable or self._model_info.is_trainable is False:
                self._student_outputs[tensor.shape].add(id(tensor) if has_ids else 0)

    def end_step(self) -> None:
        if any(self._output_has_gradient.values()):
            for info, has_gradient in self._output_has_gradient.items():
                info.had_gradient = has_gradient or bool(info.had_gradient)

    # On the host

    def find_teacher_calls(self, calls: list[LossCall], embeddings: list[tuple[int, bool]]) -> set[LossCall]:
        """Return the teacher's calls. `embeddings` holds `(num_embeddings, requires_grad)` from compiled code."""
        is_training = any(self._output_has_gradient.values()) or any(call.has_gradient for call in calls)
        if is_training or (self._is_grad_enabled and any(requires_grad for _, requires_grad in embeddings)):
            teacher_calls = {call for call in calls if not call.has_gradient}
            if self.has_spurious_gradients:
                teacher_calls |= {call for call in calls if call.is_frozen}
            self._model_info.has_teacher |= bool(teacher_calls)
            return teacher_calls

        teacher_calls = {call for call in calls if call.is_frozen and self._has_matching_student(call)}
        for call in calls:
            has_both_embeddings = (call.num_classes, True) in embeddings and (call.num_classes, False) in embeddings
            if call.call_site == COMPILED_CALL_SITE and (has_both_embeddings or self._model_info.has_teacher):
                teacher_calls.add(call)
        return teacher_calls

    def has_ambiguous_teacher(self, call: LossCall) -> bool:
        """Return whether two untrained models produced logits of this call's size, so either may be the teacher."""
        if call.has_gradient or call.is_frozen or self._was_trained:
            return False
        return any(
            shape[-1:] == (call.num_classes,) and len(ids - {0}) > 1 for shape, ids in self._student_outputs.items()
        )

    def _has_matching_student(self, call: LossCall) -> bool:
        if not self._may_belong_to_student:
            return bool(self._student_outputs)
        return any(shape[-1:] == (call.num_classes,) for shape in self._frozen_shapes & self._student_outputs.keys())


def _may_hold_activations(value: object) -> bool:
    """Return whether `value` is an object that may contain tensors, such as a Hugging Face key-value cache."""
    return not isinstance(value, Tensor) and hasattr(value, "__dict__")


class _Frame(NamedTuple):
    """An entry of the module call stack."""

    module: nn.Module
    module_info: ModuleInfo
    has_ids: bool  # in its arguments
    is_frozen_root: bool  # it is the outermost frozen module
    on_return: Callable[[object], None] | None


class ModuleTracker:
    """Maintains the module call stack in the recorder. Install `hooks` for the duration of the step."""

    def __init__(
        self, mode: LossTracingMode, teacher_detector: TeacherDetector, scan_id: int, fused_detector: FusedLossDetector
    ) -> None:
        self._recorder = mode.recorder
        self._scan_id = scan_id
        self._fused_detector = fused_detector
        self._frames: list[_Frame] = []
        self._teacher_detector = teacher_detector
        enter = functools.partial(self._recorder.call_suppressing_errors, self._push_frame)
        leave = functools.partial(self._recorder.call_suppressing_errors, self._pop_frame)
        self.hooks = TracingHooks(mode, mode.tracer.tag, enter, leave)

    def _push_frame(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]) -> None:
        recorder = self._recorder
        module_info = get_module_info(module, self._scan_id)
        arguments = (*args, *kwargs.values())
        kinds = set(map(recorder.tracer.get_kind, _find_tensors(arguments)))
        has_ids = IDS in kinds
        has_only_activations = (ACTIVATION in kinds or FROZEN in kinds) and not has_ids and LOSS not in kinds
        should_pause = module_info.is_loss_free or (module_info.is_block and has_only_activations)

        has_frozen_parent = recorder.in_frozen_module
        is_frozen_root = not has_frozen_parent and self._teacher_detector.enter(module, module_info, arguments, kinds)
        on_return = None
        if has_ids and not should_pause and not transfer.is_capturing():
            on_return = self._fused_detector.enter(module, args, kwargs, recorder)
        self._frames.append(_Frame(module, module_info, has_ids, is_frozen_root, on_return))
        recorder.modules = (*recorder.modules, module)
        recorder.in_frozen_module = has_frozen_parent or is_frozen_root
        if should_pause:
            self.hooks.pause_in_module(module)

    def _pop_frame(self, module: nn.Module, output: object) -> None:
        """Pop the frame of `module`, if it has one. `output` is None if the module raised an exception."""
        if not self._frames or self._frames[-1].module is not module:
            return
        recorder = self._recorder
        frame = self._frames.pop()
        outputs = _find_tensors((output,))
        try:
            if frame.on_return is not None and output is not None:
                frame.on_return(output)
            self._fused_detector.record_module_output(outputs)
        finally:
            recorder.modules = recorder.modules[:-1]

        detector = self._teacher_detector
        if outputs and not recorder.in_frozen_module and detector.record_trained_module(frame.module_info, outputs[0]):
            return
        activations = [tensor for tensor in outputs if recorder.tracer.get_kind(tensor) is ACTIVATION]
        detector.leave(frame.module_info, outputs, activations, recorder.in_frozen_module, frame.has_ids)
        if frame.is_frozen_root:
            recorder.in_frozen_module = False
            for tensor in activations:
                if not tensor.requires_grad or detector.has_spurious_gradients:
                    recorder.tracer.attach_node(tensor, FROZEN)


def _find_tensors(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors in `values`, and in the lists, tuples and mappings directly inside it."""
    tensors = []
    for value in values:
        if value is None:
            continue
        if isinstance(value, Tensor):
            tensors.append(value)
        elif _is_mapping(value.__class__):
            tensors += [item for item in value.values() if isinstance(item, Tensor)]
        elif isinstance(value, (list, tuple)):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors


@functools.lru_cache(256)
def _is_mapping(value_type: Any) -> bool:
    """Cache the check, because `issubclass` on an abstract class adds microseconds to each module call."""
    return issubclass(value_type, Mapping)
