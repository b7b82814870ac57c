"""Context managers that undo the side effects of an extra call to the user's code."""

import contextlib
import copy
import random
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from transformers import Trainer


@contextlib.contextmanager
def preserve_rng_state(device: torch.device) -> Iterator[None]:
    """Restore the global random number generators of Python, NumPy, the CPU and `device` on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [device] if hasattr(getattr(torch, device.type, None), "get_rng_state") else []
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def isolate_evaluation(trainer: Trainer, model: torch.nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, and restore the modes, the RNG state and the trainer's attributes on exit."""
    attributes = dict(vars(trainer))
    modes = [(module, module.training) for module in model.modules()]
    gradient_state = trainer.accelerator.gradient_state
    active_loader = gradient_state.active_dataloader
    # Subclasses accumulate their own metrics in nested containers, as TRL does by mode and by name.
    for name in attributes.keys() - {"train_dataset", "eval_dataset"}:
        vars(trainer)[name] = _copy_containers(attributes[name], depth=3)
    try:
        for module, _ in modes:
            module.training = False
        with preserve_rng_state(trainer.args.device):
            yield
    finally:
        while gradient_state.active_dataloader not in (active_loader, None):
            gradient_state.active_dataloader.end()  # accelerate unregisters only an exhausted dataloader
        for module, is_training in modes:
            module.training = is_training
        vars(trainer).clear()
        vars(trainer).update(attributes)


def _copy_containers(value: object, depth: int) -> object:
    """Copy the lists, sets and dicts in `value` up to `depth` levels, and share all other objects."""
    if not depth or type(value) not in (list, set, dict, defaultdict):
        return value
    copied = copy.copy(value)
    if isinstance(copied, dict):
        for key, item in list(copied.items()):
            copied[key] = _copy_containers(item, depth - 1)
    return copied
