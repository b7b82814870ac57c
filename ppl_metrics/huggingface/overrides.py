"""Wrap and inspect the methods that users override in a Trainer subclass."""

import functools
from collections.abc import Callable
from typing import Any


def has_user_code(instance: object, method_names: list[str], hooks: list[object]) -> bool:
    """Return whether one of `hooks`, or any definition of one of the methods of `instance`, is not library code."""
    methods = [vars(cls).get(name) for cls in type(instance).__mro__ for name in method_names]
    return not all(is_library_code(function) for function in [*methods, *hooks] if function is not None)


def is_library_code(function: object) -> bool:
    """Return whether `function`, a function or an instance, is defined in transformers, TRL or this package."""
    return getattr(function, "__module__", "").startswith(("transformers.", "trl.", "ppl_metrics."))


def wrap_method(instance: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Route the calls of a method through `wrapper`, even if a subclass overrides it without calling `super`."""
    method = vars(instance).get(name) or functools.partial(_call_class_attribute, instance, name)
    vars(instance)[name] = functools.partial(wrapper, method)


def _call_class_attribute(instance: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Look the method up at each call, because it may be patched on its class at any time."""
    method = next(vars(cls)[name] for cls in type(instance).__mro__ if name in vars(cls))
    if hasattr(type(method), "__get__"):
        method = method.__get__(instance, type(instance))
    return method(*args, **kwargs)
