"""Kernel launches and tile memory on an accelerator, counted on meta tensors."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ppl_metrics import Perplexity, functional
from ppl_metrics.scoring import dispatch


class LaunchCounter(TorchDispatchMode):
    """Counts the operators that would launch a kernel, and records the largest allocation."""

    launch_count = 0
    max_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.launch_count += "empty" not in func.name()
            self.max_bytes = max(self.max_bytes, getattr(result, "nbytes", 0))
        return result

    def count_triton_launch(self, *args, **kwargs):
        self.launch_count += 1


@pytest.fixture
def counter(monkeypatch):
    cuda = pytest.importorskip("ppl_metrics.scoring.cuda")
    counter = LaunchCounter()
    monkeypatch.setattr(cuda, "_launch", counter.count_triton_launch)
    monkeypatch.setattr(dispatch, "_load_verified_kernel", lambda *_: cuda)
    return counter


def make_meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("form", ["aligned", "sliced", "shifted and masked"])
@pytest.mark.parametrize(("interface", "max_launches"), [("update", 3), ("function", 3), ("forward", 6)])
def test_launch_count_of_logits(interface, max_launches, form, requires_grad, counter):
    logits, target = make_meta(4, 2048, 50257).requires_grad_(requires_grad), make_meta(4, 2048, dtype=torch.int64)
    shift = form == "shifted and masked"
    masks = {"attention_mask": target, "mask": target.bool()} if shift else {}
    if form == "sliced":
        logits, target = logits[:, :-1], target[:, 1:]
    metric = Perplexity(shift=shift)
    metric.update(logits, target)
    with counter:
        counter.launch_count = 0
        if interface == "function":
            functional.cross_entropy(logits, target, shift=shift, **masks)
        else:
            getattr(metric, interface)(logits, target, **masks)
    assert 2 <= counter.launch_count <= max_launches


@pytest.mark.parametrize(("hidden_size", "vocab_size", "max_launches"), [(768, 50257, 40), (4096, 128256, 80)])
def test_launch_count_and_memory_of_linear_head(hidden_size, vocab_size, max_launches, counter):
    hidden, weight = make_meta(8192, hidden_size), make_meta(vocab_size, hidden_size)
    target = make_meta(8192, dtype=torch.int64)
    with counter:
        functional.linear_token_nll(hidden, weight, target)
    assert 0 < counter.launch_count <= max_launches
    assert counter.max_bytes <= 256 << 20


def test_launch_count_of_reference_kernel():
    logits = make_meta(4, 2048, 50257)
    target, scored = make_meta(4, 2048, dtype=torch.int64), make_meta(4, 2048, dtype=torch.bool)
    with LaunchCounter() as counter:
        dispatch.score_rows(logits, target, scored)
    assert 0 < counter.launch_count <= 50
