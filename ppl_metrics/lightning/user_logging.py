"""Inspect the code of a LightningModule and its callbacks for keys that they may log. Inconclusive means they may."""

import dis
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_LIBRARIES = {"builtins", "lightning", "lightning_fabric", "ppl_metrics", "pytorch_lightning", "torch", "torchmetrics"}
# The hooks that can log a metric, but run neither in the sanity check nor before the first optimizer step.
_HOOKS_AFTER_FIRST_STEP = ("on_train_batch_end", "on_train_epoch_end", "on_validation_end")
_VALIDATION_HOOKS = ("on_validation_batch_end", "on_validation_epoch_end")
_CONFIGURATION_HOOKS = ("configure_callbacks", "configure_optimizers")  # they name keys only to monitor them


def may_log_metric(trainer: Any, key: str, metric: str, are_logged_keys_known: bool) -> bool:
    """Return whether the user's code may log `key`, although it has not yet.

    Args:
        trainer: The Trainer, whose module and callbacks are inspected.
        key: The full key, such as "val_ppl".
        metric: The metric's name within the key, such as "ppl".
        are_logged_keys_known: Whether the stage's step has run, and so has logged its unconditional keys.
    """
    owners = [trainer.lightning_module, *trainer.callbacks]
    codes = list(_iterate_user_code(owners))
    are_logged_keys_known = are_logged_keys_known and not any("sanity_checking" in code.co_names for code in codes)
    hooks = _HOOKS_AFTER_FIRST_STEP if are_logged_keys_known else _HOOKS_AFTER_FIRST_STEP + _VALIDATION_HOOKS
    if any(_is_user_defined(getattr(owner, hook)) for owner in owners for hook in hooks):
        return True
    pattern = re.compile(rf"(\S*[^a-z\s])?{re.escape(metric)}([^a-z\s]\S*)?")
    if any(pattern.fullmatch(text) for code in codes for text in _iterate_strings(code.co_consts)):
        return True
    return not are_logged_keys_known and any(
        key.startswith(start) for code in codes for start in _iterate_key_prefixes(code)
    )


def _is_user_defined(value: object) -> bool:
    return str(getattr(value, "__module__", None)).partition(".")[0] not in _LIBRARIES


def _iterate_user_code(owners: list[object]) -> Iterator[CodeType]:
    """Yield the code of the owners' methods and function attributes, and of the functions that those refer to."""
    namespaces = [vars(item) for owner in owners for item in (owner, *filter(_is_user_defined, type(owner).__mro__))]
    pending = [value for names in namespaces for name, value in names.items() if name not in _CONFIGURATION_HOOKS]
    visited = set()
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or function in visited or not _is_user_defined(function):
            continue
        visited.add(function)
        pending.append(inspect.unwrap(function))
        codes = [function.__code__]
        for code in codes:
            yield code
            codes.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
            pending.extend(map(function.__globals__.get, code.co_names))


def _iterate_strings(constants: tuple[object, ...]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _iterate_strings(tuple(constant))
        elif isinstance(constant, str):
            yield constant


def _iterate_key_prefixes(code: CodeType) -> Iterator[str]:
    """Yield the literal text with which the key of each `log` call starts, or "" if the key is computed."""
    if {"log_dict", "callback_metrics"} & set(code.co_names):
        yield ""
    instructions = [item for item in dis.get_instructions(code) if item.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    for (receiver, attribute), (_, argument) in itertools.pairwise(itertools.pairwise(instructions)):
        is_logarithm = receiver.argval in ("math", "np", "torch") or argument.opname == "CALL"
        if attribute.opname == "LOAD_ATTR" and attribute.argval == "log" and not is_logarithm:
            yield argument.argval if argument.opname == "LOAD_CONST" and isinstance(argument.argval, str) else ""
