"""Every private torch API that the package uses, resolved lazily so that a missing name causes no import error.

Private APIs of torchmetrics are used in `metrics.py`, of Lightning in `lightning/internals.py`, and of transformers in
`huggingface/`. Tests cover all of them.
"""

import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn, overrides
from torch.nn.modules import module as torch_module

_skipped_frame_functions: list[Callable[..., Any]] = []
_trace_time_functions: list[Callable[..., Any]] = []


def require_attributes(library: str, owner: object, *names: str) -> None:
    """Raise a `RuntimeError` unless `owner` has each of the dotted attribute `names`."""
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise RuntimeError(
                f"ppl_metrics relies on `{name}`, which this version of {library} does not have. Upgrade ppl_metrics, "
                f"or install a version of {library} that its docs/reference/architecture.md lists."
            ) from None


@functools.cache
def configure_torch() -> None:
    """Check the private APIs and apply this module's decorators. Call this before tracing any step."""
    importlib.import_module("torch._dynamo")
    require_attributes("torch", torch, "_C.DisableTorchFunction", "_C._are_functorch_transforms_active")
    require_attributes("torch", torch, "_C._is_fwd_grad_enabled", "_guards.CompileContext.try_get")
    require_attributes("torch", torch, "_C._len_torch_function_stack", "_C._get_function_stack_at")
    require_attributes("torch", torch, "_C._push_on_torch_function_stack", "_C._pop_torch_function_stack")
    require_attributes("torch", torch, "fx.experimental.symbolic_shapes.has_static_value")
    require_attributes("torch", torch, "_dynamo.symbolic_convert.InstructionTranslator.current_tx")
    require_attributes("torch", torch_module, "_global_forward_pre_hooks", "_global_forward_hooks")
    require_attributes("torch", torch_module, "_global_forward_hooks_always_called")
    require_attributes("torch", nn.Module(), "_forward_pre_hooks_with_kwargs", "_forward_hooks")
    require_attributes("torch", nn.Module(), "_forward_hooks_always_called")
    require_attributes("torch", torch, "_dynamo.eval_frame.set_code_exec_strategy", "_dynamo.types.FrameExecStrategy")
    require_attributes("torch", torch, "_dynamo.types.FrameAction.SKIP", "_dynamo.variables.SymNodeVariable.as_tensor")
    dynamo: Any = torch._dynamo
    skip = dynamo.types.FrameAction.SKIP
    for function in _skipped_frame_functions:
        dynamo.eval_frame.set_code_exec_strategy(function.__code__, dynamo.types.FrameExecStrategy(skip, skip))
    for function in _trace_time_functions:
        torch.compiler.assume_constant_result(function)
    _patch_float_outputs(dynamo.variables.SymNodeVariable)


def _patch_float_outputs(variable_class: Any) -> None:
    """Let a graph output a dynamic float under a torch function mode, where it would output None and crash the step.

    Dynamo converts the float to a tensor after it has stopped tracing, when it can no longer inline a mode.
    """
    as_tensor = inspect.unwrap(variable_class.as_tensor)

    @functools.wraps(as_tensor)
    def as_tensor_without_modes(variable: object, tx: Any, *args: Any, **kwargs: Any) -> Any:
        state = tx.symbolic_torch_function_state
        was_enabled = state.torch_function_mode_enabled
        state.torch_function_mode_enabled = was_enabled and not tx.output.should_exit
        try:
            return as_tensor(variable, tx, *args, **kwargs)
        finally:
            state.torch_function_mode_enabled = was_enabled

    variable_class.as_tensor = as_tensor_without_modes


def skip_dynamo_frame[Function: Callable[..., Any]](function: Function) -> Function:
    """Prevent torch.compile from compiling `function` when eager code calls it. It can still be inlined."""
    _skipped_frame_functions.append(function)
    return function


def evaluate_at_trace_time[Function: Callable[..., Any]](function: Function) -> Function:
    """Make torch.compile run `function` as plain Python and treat its result as a constant."""
    _trace_time_functions.append(function)
    return function


@evaluate_at_trace_time
def is_tracing_subgraph() -> bool:
    """Return whether Dynamo is inside an autograd.Function, `vmap` or FlexAttention, where no tensor may escape."""
    dynamo: Any = torch._dynamo
    is_nested = dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tracer.parent is not None
    return is_nested or is_in_func_transform()


def is_in_func_transform() -> bool:
    """Return whether this runs under a `torch.func` transform, whose tensors have no readable storage."""
    return torch._C._are_functorch_transforms_active()


@evaluate_at_trace_time
def is_called_from(filename: str, is_compiling: bool) -> bool:
    """Return whether a function of `filename` is on the call stack, or on the stack that Dynamo is tracing."""
    dynamo: Any = torch._dynamo
    frame: Any = inspect.currentframe()
    if is_compiling:
        frame = dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tx
    while frame is not None and frame.f_code.co_filename != filename:
        frame = getattr(frame, "parent" if is_compiling else "f_back", None)
    return frame is not None


def is_dynamic(value: float) -> bool:
    """Return whether `value` is symbolic in compiled code, where `isinstance` reports it as a float."""
    return not torch.fx.experimental.symbolic_shapes.has_static_value(value)


def is_compiler_running() -> bool:
    """In torch 2.11, `is_compiling` is true only in the traced code, and not in the compiler's own."""
    return torch._guards.CompileContext.try_get() is not None


def is_in_autograd_function() -> bool:
    """Return whether this runs in the `forward` of an autograd.Function, which disables both autograd modes."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def get_torch_library_path() -> str:
    return torch._C.__file__


def disable_torch_function() -> AbstractContextManager[object]:
    """Return a context in which operations bypass all torch function modes."""
    return torch._C.DisableTorchFunction()


def is_mode_active(mode: overrides.TorchFunctionMode) -> bool:
    """Return whether `mode` is on this thread's stack of torch function modes."""
    index = torch._C._len_torch_function_stack() - 1
    while index >= 0 and torch._C._get_function_stack_at(index) is not mode:
        index -= 1
    return index >= 0


def insert_mode(mode: overrides.TorchFunctionMode, depth: int | None = None) -> None:
    """Insert `mode` at index `depth` of the mode stack, by default on top. No `__enter__` or `__exit__` runs."""
    inner_modes = [mode]
    while depth is not None and torch._C._len_torch_function_stack() > depth:
        inner_modes.insert(1, torch._C._pop_torch_function_stack())
    for inner_mode in inner_modes:
        torch._C._push_on_torch_function_stack(inner_mode)


def remove_mode(mode: overrides.TorchFunctionMode) -> int:
    """Remove `mode` from the stack and keep all other modes. Return its former index, or the length of the stack."""
    depth = torch._C._len_torch_function_stack()
    inner_modes = []
    for index in range(depth - 1, -1, -1):
        top_mode = torch._C._pop_torch_function_stack()
        if top_mode is mode:
            depth = index
            break
        inner_modes.append(top_mode)
    while inner_modes:
        torch._C._push_on_torch_function_stack(inner_modes.pop())
    return depth


def set_module_hook(key: Any, module: nn.Module, hook: Callable[..., None] | None) -> None:
    """Set or remove a forward hook that also runs if `module` raises. A `RemovableHandle` is slow to create."""
    if hook is None:
        module._forward_hooks.pop(key, None)
        module._forward_hooks_always_called.pop(key, None)
    else:
        module._forward_hooks[key] = hook
        module._forward_hooks_always_called[key] = True


def set_global_hooks(key: str, pre_hook: Callable[..., None] | None, hook: Callable[..., None] | None) -> None:
    """Set or remove the global hooks `pre_hook(module, args, kwargs)` and `hook(module, args, output)`.

    The public API passes no kwargs to a global pre-hook, and uses a new key each time, which causes recompilation.
    """
    pre_hooks: Any = torch_module._global_forward_pre_hooks
    hooks: Any = torch_module._global_forward_hooks
    always_called: Any = torch_module._global_forward_hooks_always_called
    kwargs_key, kwargs_hook = _get_kwargs_hook(key)
    if pre_hook is None:
        pre_hooks.pop(kwargs_key, None)
        pre_hooks.pop(key, None)
    else:
        pre_hooks[kwargs_key] = kwargs_hook
        pre_hooks[key] = pre_hook
    if hook is None:
        hooks.pop(key, None)
        always_called.pop(key, None)
    else:
        hooks[key] = hook
        always_called[key] = True


@functools.cache
def _get_kwargs_hook(key: str) -> tuple[str, Callable[..., None]]:
    return f"{key} kwargs", functools.partial(_set_kwargs_flag, key)


@skip_dynamo_frame
def _set_kwargs_flag(key: Any, module: nn.Module, args: object) -> None:
    if not torch.compiler.is_compiling():
        module._forward_pre_hooks_with_kwargs[key] = True


def clear_kwargs_flag(key: Any, module: nn.Module) -> None:
    """Remove the flag that `_set_kwargs_flag` put on `module`. A `pre_hook` must call this first."""
    module._forward_pre_hooks_with_kwargs.pop(key, None)


def add_in_one_launch(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Add two lists of tensors pairwise. `torch.foreach.add` is missing in the torch that runs the CUDA tests."""
    return torch._foreach_add(list(first), list(second))
