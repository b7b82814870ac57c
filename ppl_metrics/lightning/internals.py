"""All uses of Lightning's private API, which `check_private_api` verifies at setup, and method patching.

Patches are needed because no callback hook receives a step's outputs before the optimizer step, and none runs after
the module's epoch-end hook.
"""

import functools
from collections.abc import Callable
from typing import Any, override

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger

from ppl_metrics.utilities.torch_internals import require_attributes


def check_private_api(trainer: Trainer, tensorboard_loggers: list[Logger]) -> None:
    require_attributes("Lightning", trainer, "_results", "fit_loop._data_fetcher")
    require_attributes("Lightning", trainer.fit_loop.epoch_loop, "_batches_that_stepped", "_should_check_val_fx")
    require_attributes("Lightning", trainer.validate_loop, "_combined_loader")
    for logger in tensorboard_loggers:
        require_attributes("Lightning", logger, "_prefix", "_default_hp_metric")


class DataFetcherView:
    """A read-only view of the `dataloader_iter` argument of a step that fetches its batches itself."""

    def __init__(self, iterator: Any) -> None:
        self._fetcher = iterator.data_fetcher
        self._initial_fetch_count = self._fetcher.fetched

    @staticmethod
    def find_in(args: tuple[object, ...]) -> "DataFetcherView | None":
        is_fetcher = bool(args) and type(args[0]).__name__ == "_DataFetcherWrapper"
        return DataFetcherView(args[0]) if is_fetcher else None

    @property
    def last_batch(self) -> object:
        return self._fetcher._batch

    @property
    def loader_idx(self) -> int:
        return int(self._fetcher._dataloader_idx)

    def get_fetched_batch(self) -> tuple[object, int]:
        """Return the batch and its index. The batch is None unless the step fetched exactly one."""
        fetched_one = self._fetcher.fetched == self._initial_fetch_count + 1
        return self.last_batch if fetched_one else None, self._fetcher._batch_idx


def get_running_loaders(trainer: Trainer) -> object:
    """Return the active dataloaders. During `validate`, `trainer.val_dataloaders` may be those of an earlier `fit`."""
    if trainer.state.fn == "validate":
        loop: Any = trainer.validate_loop
        return loop._combined_loader.iterables
    if trainer.training:
        return trainer.train_dataloader
    return trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders


def get_logger_step(trainer: Trainer) -> int:
    """Return the step passed to loggers. Unlike `global_step`, it is independent of the number of optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_validation_next(trainer: Trainer) -> bool:
    loop: Any = trainer.fit_loop
    return bool(loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def remove_logged_values(trainer: Trainer, owner: str) -> None:
    """Remove the values with this `owner` that were passed to `self.log` in the running loop."""
    results: Any = trainer._results or {}
    for key, result in list(results.items()):
        if getattr(getattr(result, "value", None), "owner", None) == owner:
            del results[key]


def get_logged_keys(trainer: Trainer) -> set[str]:
    """Return the keys that were passed to `self.log` in the running loop."""
    results: Any = trainer._results or {}
    keys = set()
    for result in results.values():
        meta = result.meta
        if not meta.add_dataloader_idx or meta.dataloader_idx is None:
            keys |= {meta.name, meta.forked_name(True), meta.forked_name(False)}
    return keys


def is_instance(value: object, class_name: str) -> bool:
    """Match a class by name, because the two Lightning packages define separate classes."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def get_tag_prefix(logger: Any) -> str:
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""


def logs_hp_metric(logger: Any) -> bool:
    return bool(logger._default_hp_metric)


class MethodPatch:
    """Replaces `owner.name` with `wrapper(method, *args, **kwargs)` until removed, or for one call if `once`."""

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any], once: bool) -> None:
        self._owner = owner
        self._name = name
        self._wrapper = wrapper
        self._once = once
        self._method = getattr(owner, name)
        self._shadowed = vars(owner).get(name)  # an earlier patch, or an instance attribute set by the user
        self.is_active = True
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return self._method(*args, **kwargs)
        if self._once:
            self.remove()
        return self._wrapper(self._method, *args, **kwargs)

    def remove(self) -> None:
        """Deactivate the patch. If a later patch wraps it, it is uninstalled together with that patch."""
        self.is_active = False
        attributes = vars(self._owner)
        while isinstance(outermost := attributes.get(self._name), MethodPatch) and not outermost.is_active:
            if outermost._shadowed is None:
                del attributes[self._name]
            else:
                attributes[self._name] = outermost._shadowed

    @override
    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as the unpatched method, so that copies of the owner are not patched."""
        if self._shadowed:
            return functools.partial, (self._shadowed,)
        return functools.partial, (getattr(type(self._owner), self._name), self._owner)


class PatchRegistry:
    """Tracks the patches of one run, so that all are removed when it ends, even by an exception."""

    def __init__(self) -> None:
        self._patches: dict[tuple[int, str], MethodPatch] = {}

    def add(self, owner: object, name: str, wrapper: Callable[..., Any], once: bool = True) -> None:
        if (id(owner), name) in self._patches:
            self.remove(owner, name)
        self._patches[id(owner), name] = MethodPatch(owner, name, wrapper, once)

    def remove(self, owner: object, name: str) -> None:
        if (patch := self._patches.pop((id(owner), name), None)) and patch.is_active:
            patch.remove()

    def remove_all(self) -> None:
        while self._patches:
            self._patches.popitem()[1].remove()
