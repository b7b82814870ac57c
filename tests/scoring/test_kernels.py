"""The kernels: values against float64, memory, threads and fallbacks."""

import functools
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

from ppl_metrics import PerplexityWarning, functional
from ppl_metrics.scoring import cpu, dispatch, linear, reference, simd
from ppl_metrics.utilities.checks import TokenSelection
from tests.support import kernel_cases
from tests.support.helpers import ROOT, approx, compute_reference_nll, measure_peak_growth_mb, run_python


@pytest.mark.parametrize("dtype", kernel_cases.DTYPES)
@pytest.mark.parametrize("kernel", [reference.reduce_rows, cpu.reduce_rows, dispatch.score_rows])
def test_kernel_matches_float64(kernel, dtype):
    kernel_cases.check_kernel(kernel, dtype)


@pytest.mark.parametrize("dtype", kernel_cases.DTYPES)
def test_cpu_gradient_matches_float64(dtype):
    kernel_cases.check_gradients(cpu, dtype)


@pytest.mark.parametrize("dtype", kernel_cases.DTYPES)
def test_score_rows_transposed_logits(dtype):
    for name, logits, target in kernel_cases.generate_cases(dtype):
        copies = 1 + 2500 // target.shape[1] if logits.shape[-1] < 100 else 7  # more than a tile, or part of a vector
        logits, target = logits.repeat(1, copies, 1).mT.contiguous().mT, target.repeat(1, copies)
        actual = dispatch.score_rows(logits, target.clamp(min=0), target != -100, min_kernel_numel=1).nll
        np.testing.assert_allclose(actual, compute_reference_nll(logits, target), rtol=2e-6, atol=1e-14, err_msg=name)


@pytest.mark.parametrize("dtype", kernel_cases.DTYPES)
def test_compute_small_nll_matches_float64(dtype):
    for name, logits, target in kernel_cases.generate_cases(dtype):
        actual = cpu.compute_small_nll(logits.contiguous(), target, target != -100)
        np.testing.assert_allclose(actual, compute_reference_nll(logits, target), rtol=2e-6, atol=1e-14, err_msg=name)


@pytest.mark.parametrize("dtype", kernel_cases.DTYPES)
def test_cpu_sum_matches_float64(dtype):
    for name, logits, target in kernel_cases.generate_cases(dtype):
        expected = compute_reference_nll(logits, target)
        # Each row alone too, because one NaN would hide the others.
        for mask in (torch.ones_like(target), *torch.eye(target.numel()).view(-1, *target.shape)):
            is_scored = (mask != 0) & (target != -100)
            totals = cpu.sum_nll(logits, TokenSelection(target, mask, None, -100, False))
            np.testing.assert_allclose(totals[0], expected[is_scored].sum(), rtol=2e-6, atol=1e-14, err_msg=name)
            assert totals[1] == is_scored.sum()


def test_cpu_sum_selects_tokens():
    kernel_cases.check_sums(requires_grad=False)


@pytest.mark.parametrize("target_logit", [-80.0, 0.0, 30.0])
def test_cpu_sum_of_many_rows_on_several_threads(target_logit, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    logits, target = torch.randn(3, 20_000, 40), torch.randint(40, (3, 20_000))
    logits.scatter_(-1, target.unsqueeze(-1), target_logit)
    other_sums = (logits.double() - target_logit).exp().scatter(-1, target.unsqueeze(-1), 0).sum(-1)
    np.testing.assert_allclose(functional.cross_entropy(logits, target), other_sums.log1p().mean(), rtol=2e-6)


def test_cpu_sum_raises_for_invalid_values():
    logits, ids = torch.randn(4, 5, 256), torch.randint(256, (4, 5))
    for selection in kernel_cases.make_invalid_selections(ids):
        with pytest.raises(ValueError, match=r"outside the vocabulary|only 0 and 1"):
            cpu.sum_nll(logits, selection)


def test_simd_checksum_invalidates_numba_cache():
    assert zlib.crc32(Path(simd.__file__).read_text().encode()) == cpu.SIMD_CHECKSUM


@pytest.mark.parametrize("dtype", kernel_cases.DTYPES)
def test_score_rows_of_one_time_step(dtype):
    logits, target = torch.randn(5, 3, 70).to(dtype), torch.randint(70, (5, 3))
    target[2] = -100
    for rows in (logits[:, 1], logits[:1, 1].expand(5, -1), logits[:, 1, :69]):
        ids = target.clamp(max=68)[:, 1]
        actual = dispatch.score_rows(rows, ids, (target >= 0)[:, 1]).nll
        np.testing.assert_allclose(actual, compute_reference_nll(rows, ids), rtol=2e-6)


def test_score_rows_small_strided_logits_keep_normalizer():
    logits, target = torch.randn(6, 40)[:, ::2], torch.randint(20, (6,))
    scores = dispatch.score_rows(logits, target, target >= 0, min_kernel_numel=1, needs_normalizer=True)
    np.testing.assert_allclose(sum(scores.normalizer), logits.double().logsumexp(-1), rtol=1e-5)


def test_score_rows_float64_logits():
    kernel_cases.check_kernel(dispatch.score_rows, torch.float64)


def test_dispatch_rejects_incorrect_kernel(monkeypatch):
    reduce_rows = cpu.reduce_rows
    monkeypatch.setattr(cpu, "reduce_rows", lambda logits, *rest: reduce_rows(logits[..., :-1], *rest))
    monkeypatch.setattr(dispatch, "_load_verified_kernel", functools.cache(dispatch._load_verified_kernel.__wrapped__))
    logits, target = torch.randn(9, 5000), torch.randint(4000, (9,))
    with pytest.warns(PerplexityWarning, match="slower kernel"):
        np.testing.assert_allclose(
            functional.token_nll(logits, target), compute_reference_nll(logits, target), rtol=1e-6
        )


def test_dispatch_uses_reference_for_tensor_subclass(monkeypatch):
    class Subclass(torch.Tensor):
        pass

    monkeypatch.setattr(dispatch, "_load_verified_kernel", None)
    logits, target = torch.randn(9, 5000), torch.randint(5000, (9,))
    actual = dispatch.score_rows(logits.as_subclass(Subclass), target, target >= 0).nll
    np.testing.assert_allclose(actual, compute_reference_nll(logits, target), rtol=1e-6)


@pytest.mark.parametrize("vocab_size", [9, 9000])
def test_dispatch_uses_reference_for_mask_without_storage(vocab_size):
    logits, target, mask = torch.randn(6, vocab_size), torch.randint(vocab_size, (6,)), torch.arange(6) > 1
    actual = dispatch.score_rows(logits, target, TwoTensor(mask, mask.clone())).nll
    np.testing.assert_allclose(actual.a, compute_reference_nll(logits, target.where(mask, -100)), rtol=2e-6)


def test_dispatch_uses_reference_for_lazily_negated_logits():
    logits, target = torch.randn(6, 9), torch.randint(9, (6,))
    actual = functional.token_nll(torch._neg_view(-logits), target)
    np.testing.assert_allclose(actual, compute_reference_nll(logits, target), rtol=2e-6)


def test_cpu_kernel_float16_on_generic_target(tmp_path):
    script = """
import torch, ppl_metrics as pm
print(pm.functional.perplexity(torch.zeros(99, 1000).half(), torch.zeros(99).long()).item())
"""
    output = run_python("-c", script, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))
    assert float(output.split()[-1]) == approx(1000)


def test_backward_allocates_only_the_gradient():
    setup = """
logits, target = torch.zeros(4, 256, 50000).bfloat16().requires_grad_(), torch.zeros(4, 256).long()
pm.functional.cross_entropy(torch.zeros(9, 9000).bfloat16().requires_grad_(), target[0, :9]).backward()
"""
    assert (
        measure_peak_growth_mb(setup, "pm.functional.cross_entropy(logits, target, shift=True).backward()") < 110
    )  # of 98


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[:, 1:, ::2],
        lambda x: x.permute(2, 0, 1, 3),
        lambda x: x[0, 0],
        lambda x: x[:, 0, 0],
        lambda x: x[..., ::2],
        lambda x: x.flatten(0, 1).transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.flatten(),
    ],
)
def test_cpu_kernel_strided_views_on_several_threads(view, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    logits = view(torch.randn(3, 4, 6, 70001))
    target = torch.randint(logits.shape[-1], logits.shape[:-1])
    np.testing.assert_allclose(functional.token_nll(logits, target), compute_reference_nll(logits, target), rtol=1e-6)


def test_cpu_kernel_offsets_exceed_int32():
    memory = torch.empty(2**31 + 2**17, dtype=torch.bfloat16)  # untouched pages cost nothing
    logits = memory.as_strided((2, 2**17), (2**31, 1)).normal_()
    target = torch.tensor([5, 7])
    np.testing.assert_allclose(functional.token_nll(logits, target), compute_reference_nll(logits, target), rtol=1e-6)


def test_cpu_kernel_lazy_import_thread_count_and_fork():
    script = """
import os, sys, threading, time, torch, ppl_metrics as pm
def compute_ppl(rows): return round(pm.functional.perplexity(torch.zeros(rows, 1000), torch.zeros(rows).long()).item())
def count_threads():
    seen = set()
    pm.scoring.cpu._run_in_threads(lambda _: (seen.add(threading.get_ident()), time.sleep(0.02)), range(20))
    return len(seen)
assert round(pm.functional.entropy(torch.zeros(10, 1000)).exp().item()) == 1000 and "numba" not in sys.modules
assert compute_ppl(10) == 1000
assert not any("lightning" == name.split(".")[0].removeprefix("pytorch_") for name in sys.modules)
assert compute_ppl(9000) == 1000 and "numba" in sys.modules and count_threads() == 1
logits, target = torch.zeros(9000, 1000), torch.zeros(9000).long()
torch.set_num_threads(2)
pm.functional.token_nll(logits, target)
assert count_threads() == 2
if not (child := os.fork()):
    last = round(pm.functional.token_nll(logits, target)[-1].exp().item())
    os._exit(0 if last == 1000 and count_threads() == 2 else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    run_python("-c", script)


def test_threads_propagate_keyboard_interrupt(monkeypatch):
    def task(argument):
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(KeyboardInterrupt):
        cpu._run_in_threads(task, range(2))


def test_cpu_kernel_without_writable_cache(tmp_path):
    shutil.copytree(ROOT / "ppl_metrics", tmp_path / "ppl_metrics", ignore=shutil.ignore_patterns("__pycache__"))
    blocked = tmp_path / "ppl_metrics" / "scoring" / "__pycache__"
    blocked.touch()  # unlike permissions, a file at this path also blocks root
    script = """
import os, torch, warnings, ppl_metrics as pm
assert pm.__file__.startswith(os.getcwd())
warnings.filterwarnings("error", "ppl_metrics")
print(pm.functional.perplexity(torch.zeros(999, 1000), torch.zeros(999).long()).item())
"""
    output = run_python("-c", script, cwd=tmp_path, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert float(output.split()[-1]) == approx(1000)


def test_dispatch_falls_back_on_import_error():
    script = """
import sys, torch, ppl_metrics as pm
sys.modules["numba"] = None
print(pm.functional.perplexity(torch.zeros(999, 1000), torch.zeros(999).long()).item())
"""
    output = run_python("-c", script)
    assert "slower kernel" in output
    assert float(output.split()[-1]) == approx(1000)


def test_update_does_not_copy_logits():
    setup = """
logits = torch.zeros(8, 1250, 50000); target = torch.zeros(8, 1250).long()
pm.Perplexity().update(logits[0, :9], target[0, :9]); pm.Entropy().update(logits[0, :9])
"""
    work = """
pm.Perplexity(shift=True).update(logits, target)
pm.Perplexity()(logits.requires_grad_(), target)
pm.Perplexity().update(logits[:2, :, ::2], target[:2])
"""
    assert measure_peak_growth_mb(setup, work) < 16
    work = """
pm.Entropy()(logits[:1].requires_grad_())
pm.CrossEntropy().update(logits[:1], torch.full((50000,), 1 / 50000).expand(1, 1250, -1))
"""
    assert measure_peak_growth_mb(setup, work) < 40  # of 250


def test_linear_memory_is_bounded():
    setup = """
hidden, weight, target = torch.randn(6000, 16), torch.randn(100000, 16), torch.zeros(6000).long()
pm.functional.linear_token_nll(hidden[:9], weight, target[:9])
"""
    assert measure_peak_growth_mb(setup, "pm.functional.linear_token_nll(hidden, weight, target)") < 128


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("with_bias", [False, True])
def test_linear_matches_the_full_logits_across_tiles(dtype, with_bias, monkeypatch):
    monkeypatch.setattr(linear, "TILE_TOKENS", 4)
    monkeypatch.setattr(linear, "TILE_BYTES", 800)
    # Small integers make every product exact, whatever the order of summing.
    hidden, weight = torch.randint(-3, 4, (3, 7, 8)).to(dtype), torch.randint(-3, 4, (333, 8)).to(dtype)
    target = torch.randint(200, 333, (3, 7))
    target[1, 3:] = -100
    hidden[1, 4] = torch.nan
    bias = None
    if with_bias:
        bias = torch.randint(3, (333,)).to(dtype)
        bias[:151], target[0, 1] = -torch.inf, 3
    nll = functional.linear_token_nll(hidden, weight, target, bias, shift=True)
    np.testing.assert_allclose(
        nll, compute_reference_nll(F.linear(hidden, weight, bias)[:, :-1], target[:, 1:]), 1e-5, 1e-14
    )


def test_linear_does_not_copy_weight_under_autocast():
    setup = """
hidden, weight, target = torch.randn(64, 1024), torch.zeros(200_000, 1024).add_(0.01), torch.zeros(64).long()
score = torch.autocast("cpu", torch.bfloat16)(pm.functional.linear_token_nll)
score(hidden, weight[:999], target)
"""
    assert measure_peak_growth_mb(setup, "score(hidden, weight, target)") < 128  # a copy would take 400


def test_linear_autocast_and_edge_shapes():
    hidden, weight, target = torch.randn(5, 8).bfloat16(), torch.randn(30, 8), torch.randint(30, (5,))
    with torch.autocast("cpu", torch.bfloat16):
        nll, logits = functional.linear_token_nll(hidden, weight, target), F.linear(hidden, weight)
    np.testing.assert_allclose(nll, compute_reference_nll(logits, target), rtol=1e-5)
    assert functional.linear_token_nll(hidden[:0], weight, target[:0]).shape == (0,)
    single = functional.linear_token_nll(hidden[0], weight, target[0])
    assert single.item() == approx(compute_reference_nll(hidden[0].float() @ weight.T, target[0]))
    with pytest.raises(ValueError, match=r"weight\.T"):
        functional.linear_token_nll(hidden, weight.T, target)
    with pytest.raises(ValueError, match="`bias` must have shape"):
        functional.linear_token_nll(hidden, weight, target, torch.zeros(8))
