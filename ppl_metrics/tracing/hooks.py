"""Installs and removes the process-wide state of tracing: the torch function mode and the module hooks.

The hooks are global, so that a pickled or copied model contains none of them.
"""

import functools
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch.compiler.config
from torch import nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ppl_metrics.utilities import torch_internals

# The hooks ignore the wrapper module of torch.compile, but torch would warn about them at every step.
_COMPILE_WARNING = re.compile(r"Using `torch\.compile\(module\)` when there are global hooks")
_IGNORE_COMPILE_WARNING = ("ignore", _COMPILE_WARNING, UserWarning, None, 0)

_installed_hooks: set["TracingHooks"] = set()


class TracingHooks:
    """Calls `enter(module, args, kwargs)` and `leave(module, output)` around each module call in this thread."""

    has_seen_compiled_code = False  # in any step of this process

    def __init__(self, mode: TorchFunctionMode, key: str, enter: Callable[..., None], leave: Callable[..., None]):
        self._mode = mode
        self._key = key
        self._resume_key = key + " resume"
        self._enter = enter
        self._leave = leave
        self._thread_id = threading.get_ident()
        self._paused_module: nn.Module | None = None  # tracing resumes when it returns
        self._paused_depth = 0  # the index that the tracing mode had in torch's mode stack
        self._warning_filters: Any = warnings.filters
        self._saved_recompile_limit: int | None = None

    def install(self) -> None:
        _installed_hooks.add(self)
        if TracingHooks.has_seen_compiled_code:
            # A compiled function that runs both with and without tracing needs twice as many graphs.
            self._saved_recompile_limit = torch.compiler.config.recompile_limit
            torch.compiler.config.recompile_limit = 2 * self._saved_recompile_limit
        # `warnings.filterwarnings` would reset Python's registry of displayed warnings at every step.
        self._warning_filters.insert(0, _IGNORE_COMPILE_WARNING)
        torch_internals.insert_mode(self._mode)
        torch_internals.set_global_hooks(self._key, self._pre_forward_hook, self._forward_hook)

    def remove(self) -> None:
        if self not in _installed_hooks:
            return
        _installed_hooks.remove(self)
        torch_internals.set_global_hooks(self._key, None, None)
        if self._paused_module is not None:
            torch_internals.set_module_hook(self._resume_key, self._paused_module, None)
            self._paused_module = None
        torch_internals.remove_mode(self._mode)
        self._enter = self._leave = _ignore_call  # breaks a reference cycle, so the trace is freed when the step ends
        if _IGNORE_COMPILE_WARNING in self._warning_filters:
            self._warning_filters.remove(_IGNORE_COMPILE_WARNING)
        if self._saved_recompile_limit is not None:
            torch.compiler.config.recompile_limit = self._saved_recompile_limit

    def pause_in_module(self, module: nn.Module) -> None:
        """Disable the tracing mode and the hooks until `module`, which is about to run, returns."""
        self._paused_depth = torch_internals.remove_mode(self._mode)
        self._paused_module = module
        # A module-level hook disables the fast path of an encoder layer.
        if isinstance(module, nn.TransformerEncoderLayer):
            torch_internals.set_global_hooks(self._key, None, self._resume_tracing)
        else:
            torch_internals.set_global_hooks(self._key, None, None)
            torch_internals.set_module_hook(self._resume_key, module, self._resume_tracing)

    @torch_internals.skip_dynamo_frame
    def _pre_forward_hook(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        if is_compiling():
            return
        torch_internals.clear_kwargs_flag(self._key, module)
        # The mode is inactive in other threads and during the recomputation of an activation checkpoint.
        if torch_internals.is_mode_active(self._mode):
            self._enter(module, args, kwargs or {})

    @torch_internals.skip_dynamo_frame
    def _forward_hook(self, module: nn.Module, args: object, output: object) -> None:
        if not is_compiling() and threading.get_ident() == self._thread_id:
            self._leave(module, output)

    @torch_internals.skip_dynamo_frame
    def _resume_tracing(self, module: nn.Module, args: object, output: object) -> None:
        if is_compiling() or module is not self._paused_module or threading.get_ident() != self._thread_id:
            return
        self._paused_module = None
        torch_internals.set_module_hook(self._resume_key, module, None)
        self._leave(module, output)
        torch_internals.insert_mode(self._mode, self._paused_depth)
        torch_internals.set_global_hooks(self._key, self._pre_forward_hook, self._forward_hook)


def get_unused_tag() -> str:
    """Return the tag for a new tracer. Compiled code guards on it, so it depends only on the thread and the nesting."""
    thread_id = threading.get_ident()
    return _format_tag(thread_id, [hooks._thread_id for hooks in list(_installed_hooks)].count(thread_id))


@functools.lru_cache(256)
def _format_tag(thread_id: int, depth: int) -> str:
    return sys.intern(f"_ppl_metrics_{thread_id}_{depth}")  # Python caches attribute lookups by interned names only


def _ignore_call(*args: object) -> None:
    pass


def _remove_all_hooks() -> None:
    """Stop tracing in a process forked during a step, such as a dataloader worker, which never ends that step."""
    for hooks in list(_installed_hooks):
        hooks.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_remove_all_hooks)
