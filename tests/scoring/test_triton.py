"""The Triton kernels without a GPU: their values in the interpreter, and their compilation."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ppl_metrics.utilities.checks import TokenSelection
from tests.support import kernel_cases
from tests.support.helpers import run_python

triton = pytest.importorskip("triton")
cuda = pytest.importorskip("ppl_metrics.scoring.cuda")

IDS = torch.zeros(2, 3, dtype=torch.int64)
MASK = IDS == 0


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled_kernels(request, monkeypatch):
    """Make each launch compile its kernel for the actual arguments instead, and collect the results."""
    target = triton.backends.compiler.GPUTarget("cuda", request.param, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: request.param,  # Triton caches the target by device index
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    kernels = []

    def compile_kernel(kernel, program_count, *arguments, num_warps):
        kernels.append(kernel.warmup(*arguments, grid=(program_count,), num_warps=num_warps, enable_fp_fusion=True))

    monkeypatch.setattr(type(triton.runtime.driver), "active", driver)
    monkeypatch.setattr(cuda, "_launch", compile_kernel)
    return kernels


def sum_shifted_nll(logits):
    cuda.sum_rows(logits, TokenSelection(IDS, MASK, IDS, -100, shift=True), needs_normalizer=True)


def reduce_with_logit_metrics(logits):
    cuda.reduce_rows(logits, IDS, MASK, ("accuracy", "entropy"))


def reduce_with_soft_target(logits):
    cuda.reduce_rows(logits, logits, MASK, ())


def compute_gradient(logits):
    cuda.compute_gradient(logits, None, MASK, torch.zeros(2, 3, 5))


def get_register_count(kernel):
    Path("kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", "kernel.cubin"], text=True)
    return int(re.search(r"REG:(\d+)", usage)[1])


def test_triton_kernel_in_interpreter():
    run_python("-m", kernel_cases.__name__, TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    ("launch", "dtype", "vocab_size", "max_registers"),
    [
        (sum_shifted_nll, torch.bfloat16, 50257, [64, 64]),
        (sum_shifted_nll, torch.float16, 256, [72, 64]),
        (reduce_with_logit_metrics, torch.bfloat16, 32000, [96]),
        (reduce_with_soft_target, torch.float32, 32000, [128]),
        (compute_gradient, torch.bfloat16, 32000, [64]),
    ],
)
def test_triton_kernel_compiles_to_wide_loads(launch, dtype, vocab_size, max_registers, compiled_kernels):
    launch(torch.zeros(2, 3, vocab_size, dtype=dtype))
    assert "ld.global.v4" in compiled_kernels[0].asm["ptx"]
    for kernel, limit in zip(compiled_kernels, max_registers, strict=True):
        assert get_register_count(kernel) <= limit
