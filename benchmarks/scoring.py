"""Benchmark the metrics and functions against other implementations, on the CPU or on CUDA."""

import importlib.util
import os
import tempfile
from functools import partial

import torch
import torch.nn.functional as F
import torchmetrics
from timing import disable_malloc_trimming, measure_median_times, run_in_subprocess

from ppl_metrics import Perplexity, PerplexityMeter, functional

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def make_batch(token_count, vocab_size, dtype=torch.float32, device="cpu"):
    logits = torch.empty(4, token_count // 4, vocab_size, dtype=dtype, device=device)
    for row in logits:
        row.copy_(torch.randn(row.shape, device=device).mul_(2))
    return logits, torch.randint(vocab_size, (4, token_count // 4), device=device)


def compute_eager_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1).float(), target.flatten())


def compute_float64_perplexity(logits, target):
    chunks = zip(logits.flatten(0, 1).split(256), target.flatten().split(256), strict=True)
    return (sum(F.cross_entropy(x.double(), y, reduction="sum") for x, y in chunks) / target.numel()).exp().item()


def make_baselines(logits, target):
    """Return {name: (function to time, function that returns the resulting perplexity)}."""
    torch.compiler.reset()
    compiled = torch.compile(compute_eager_loss, dynamic=False)
    torchmetrics_metric = torchmetrics.text.Perplexity().to(logits.device)
    baselines = {
        "torchmetrics": (lambda: torchmetrics_metric.update(logits, target), torchmetrics_metric.compute),
        "eager": (lambda: compute_eager_loss(logits, target), lambda: compute_eager_loss(logits, target).exp()),
        "compiled": (lambda: compiled(logits, target), lambda: compiled(logits, target).exp()),
    }
    if logits.is_cuda and importlib.util.find_spec("liger_kernel"):
        loss = importlib.import_module("liger_kernel.transformers").LigerCrossEntropyLoss()
        flat = logits.flatten(0, 1), target.flatten()
        baselines["Liger"] = (lambda: loss(*flat), lambda: loss(*flat).float().exp())
    return baselines


UPDATE_SHAPES = {  # (token count, vocabulary size, dtypes)
    "cpu": [
        (131072, 256, ("float32", "bfloat16")),
        (131072, 384, ("float32", "bfloat16")),
        (2048, 50257, tuple(DTYPES)),
        (512, 256000, ("float32", "bfloat16")),
    ],
    "cuda": [
        (262144, 256, ("bfloat16",)),
        (8192, 50257, ("float32", "bfloat16")),
        *((8192, vocab_size, ("bfloat16",)) for vocab_size in (32000, 128256, 262144)),
    ],
}
LINEAR_SHAPES = {  # (token count, hidden size, vocabulary size, dtype)
    "cpu": [(2048, 768, 50257, "float32"), (256, 4096, 128256, "float32"), (8192, 256, 32000, "float32")],
    "cuda": [(8192, 768, 50257, "bfloat16"), (8192, 4096, 128256, "bfloat16"), (16384, 2048, 151936, "bfloat16")],
}


def benchmark_update(device):
    for token_count, vocab_size, dtype_names in UPDATE_SHAPES[device]:
        for name in dtype_names:
            yield _measure_update(*make_batch(token_count, vocab_size, DTYPES[name], device), name, device)


def benchmark_update_without_page_faults(device):
    disable_malloc_trimming()
    yield _measure_update(*make_batch(1024, 65537, device=device), "float32", device)


def _measure_update(logits, target, dtype, device):
    metric, reference_ppl = Perplexity().to(device), compute_float64_perplexity(logits, target)
    candidates = {
        "ppl_metrics": (lambda: metric.update(logits, target), metric.compute),
        **make_baselines(logits, target),
    }
    sum_logits = logits.view(-1).view(torch.float32).sum
    times = measure_median_times(
        {"read": sum_logits, **{name: call for name, (call, _) in candidates.items()}},
        device,
        call_count=1 + 9 * logits.is_cuda,
    )
    errors = {name: f"({abs(float(value()) / reference_ppl - 1):.0e})" for name, (_, value) in candidates.items()}
    return {
        "tokens x vocabulary": f"{target.numel():,} x {logits.shape[-1]:,}",
        "dtype": dtype,
        "ppl_metrics": f"{1e3 * times['ppl_metrics']:.3g} ms {errors.pop('ppl_metrics')}",
        "read": f"{times['read'] / times['ppl_metrics']:.2f}x",
        **{name: f"{times[name] / times['ppl_metrics']:.1f}x {error}" for name, error in errors.items()},
    }


def benchmark_interfaces(device):
    """Compare other entry points, inputs and sizes with torchmetrics on the same input."""
    logits, target = make_batch(1024, 65537, device=device)
    padded = target.masked_fill(torch.arange(256, device=device) >= 128, -100)
    peaked = logits.scatter(-1, target.unsqueeze(-1), 30.0)
    metric, shifted_metric = Perplexity().to(device), Perplexity(shift=True).to(device)
    torchmetrics_metric = torchmetrics.text.Perplexity(-100).to(device)

    def measure_case(name, call, baseline, call_count=1):
        times = measure_median_times({"ppl_metrics": call, "baseline": baseline}, device, call_count=call_count)
        return {
            "case": name,
            "ppl_metrics": f"{1e3 * times['ppl_metrics']:.3g} ms",
            "torchmetrics": f"{times['baseline'] / times['ppl_metrics']:.1f}x",
        }

    def measure_update(name, *inputs, call_count=1):
        return measure_case(
            name, lambda: metric.update(*inputs), lambda: torchmetrics_metric.update(*inputs), call_count
        )

    def measure_forward(name, *inputs, call_count=1):
        return measure_case(name, lambda: metric(*inputs), lambda: torchmetrics_metric(*inputs), call_count)

    def measure_function(name, *inputs, call_count=1):
        baseline = torchmetrics.functional.text.perplexity
        return measure_case(name, lambda: functional.perplexity(*inputs), lambda: baseline(*inputs, -100), call_count)

    yield measure_update("`update`", logits, target)
    yield measure_function("`functional.perplexity`", logits, target)
    yield measure_forward("`forward`, logits that require grad", logits.detach().requires_grad_(), target)
    yield measure_case(
        "`shift=True`",
        lambda: shifted_metric.update(logits, target),
        lambda: torchmetrics_metric.update(logits[:, :-1], target[:, 1:]),
    )
    yield measure_update("time-major view", logits.transpose(0, 1), target.T)
    yield measure_update("half padding", logits, padded)
    yield measure_update("peaked on the target", peaked, target)
    yield measure_update("peaked elsewhere, by over 100", peaked.mul_(5), target.flip(1))
    yield measure_update("uniform logits", peaked.zero_(), target)
    yield measure_update(
        "view of [batch, vocabulary, time]", logits.transpose(1, 2).contiguous().transpose(1, 2), target
    )
    yield measure_update("float64", logits.double(), target)
    for token_count, vocab_size in ((64, 32000), (512, 256), (64, 256)):
        yield measure_update(
            f"{token_count} x {vocab_size:,}", *make_batch(token_count, vocab_size, device=device), call_count=20
        )
    for name, measure in {"update": measure_update, "forward": measure_forward, "function": measure_function}.items():
        yield measure(f"16 x 20, {name}", *make_batch(16, 20, device=device), call_count=200)
    torchmetrics_metric.ignore_index = None
    yield measure_update(
        "16 x 20, update, torchmetrics with no `ignore_index`", *make_batch(16, 20, device=device), call_count=200
    )


def benchmark_other_paths(device):
    """Compare each code path with the same computation in torch, compiled unless the row names another baseline."""

    def measure_case(path, shape, candidate, baseline, name="compiled torch"):
        times = measure_median_times(
            {"ppl_metrics": candidate, "baseline": baseline}, device, call_count=1 + 9 * (device == "cuda")
        )
        ratio = f"{times['baseline'] / times['ppl_metrics']:.2f}x"
        return {
            "path": path,
            "logits": shape,
            "ppl_metrics": f"{1e3 * times['ppl_metrics']:.3g} ms",
            "baseline": name,
            "baseline time": ratio,
        }

    def compile_function(function):
        torch.compiler.reset()
        return torch.compile(function, dynamic=False)

    def make_gradient_call(loss, logits, *arguments):
        return lambda: torch.autograd.grad(loss(logits, *arguments), logits)

    def compute_torch_entropy(logits):
        return -((log_probs := logits.float().log_softmax(-1)).exp() * log_probs).sum(-1).mean()

    def compute_torch_soft_ce(logits, soft_targets):
        return F.cross_entropy(logits.flatten(0, 1).float(), soft_targets.flatten(0, 1).float())

    token_count, vocab_size = (8192 if device == "cuda" else 1500), 49152
    for dtype in ("float32", "bfloat16"):
        logits, target = make_batch(token_count, vocab_size, DTYPES[dtype], device)
        shape, soft_targets, leaf = (
            f"{token_count:,} x {vocab_size:,} {dtype}",
            logits.flip(0).softmax(-1),
            logits.detach().requires_grad_(),
        )
        candidate = make_gradient_call(functional.cross_entropy, leaf, target)
        yield measure_case(
            "loss and gradient",
            shape,
            candidate,
            make_gradient_call(compile_function(compute_eager_loss), leaf, target),
        )
        if device == "cuda" and importlib.util.find_spec("liger_kernel"):
            loss = importlib.import_module("liger_kernel.transformers").LigerCrossEntropyLoss()
            liger = make_gradient_call(loss, leaf.detach().flatten(0, 1).clone().requires_grad_(), target.flatten())
            yield measure_case("loss and gradient", shape, candidate, liger, "Liger")
        for path, package_function, torch_function, inputs in (
            ("entropy", functional.entropy, compute_torch_entropy, ()),
            ("soft targets", functional.cross_entropy, compute_torch_soft_ce, (soft_targets,)),
        ):
            yield measure_case(
                path,
                shape,
                partial(package_function, logits, *inputs),
                partial(compile_function(torch_function), logits, *inputs),
            )
            yield measure_case(
                f"{path} and gradient",
                shape,
                *(
                    make_gradient_call(function, leaf, *inputs)
                    for function in (package_function, compile_function(torch_function))
                ),
            )
        meters = PerplexityMeter(accuracy=True, entropy=True), PerplexityMeter()
        yield measure_case(
            "loss, accuracy and entropy",
            shape,
            *(partial(meter.update, logits, target) for meter in meters),
            "ppl_metrics, loss only",
        )
    for shape in ((16, 256, 8192), (6, 1025, 3000)):
        class_major_logits, target = (
            torch.randn(shape, device=device),
            torch.randint(shape[1], shape[::2], device=device),
        )
        functions = (
            partial(functional.cross_entropy, class_major_logits.mT, target),
            partial(F.cross_entropy, class_major_logits, target),
        )
        yield measure_case(
            "classes on a middle axis",
            " x ".join(f"{size:,}" for size in shape) + " float32",
            *functions,
            "eager torch",
        )


class FusedHead(torch.nn.Module):
    """A stub for a fused loss. It caches its value, so that only the meter's work is timed."""

    softcap = 30.0
    value = None

    def forward(self, weight, hidden, target):
        if self.value is None:
            with torch._C.DisableTorchFunction():
                logits = self.softcap * (F.linear(hidden, weight).float() / self.softcap).tanh()
                self.value = F.cross_entropy(logits, target)
        return self.value.clone()


def watch_fused_head(meter, loss, hidden, weight, target):
    with meter.watch(target):
        loss(weight, hidden, target)


def benchmark_linear(device):
    for token_count, hidden_size, vocab_size, name in LINEAR_SHAPES[device]:
        hidden = torch.randn(token_count, hidden_size, device=device).to(DTYPES[name]) / 4
        weight = torch.randn(vocab_size, hidden_size, device=device).to(DTYPES[name]) / 4
        inputs = hidden, weight, torch.randint(vocab_size, (token_count,), device=device)
        meter = PerplexityMeter(accuracy=True, entropy=True)
        candidates = {
            "matmul": partial(F.linear, hidden, weight),
            "`linear_token_nll`": partial(functional.linear_token_nll, *inputs),
            "fused, with accuracy, entropy and a soft cap": partial(watch_fused_head, meter, FusedHead(), *inputs),
        }
        times = measure_median_times(candidates, device)
        matmul_time = times.pop("matmul")
        yield {
            "tokens x features x vocabulary": f"{token_count:,} x {hidden_size:,} x {vocab_size:,}",
            "dtype": name,
            **{label: f"{time / matmul_time:.2f}" for label, time in times.items()},
        }


MEMORY_SCRIPT = """
import re, torch, torchmetrics, ppl_metrics as pm
def read_status_kb(name): return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
logits, target = torch.zeros(1, 10000, 50257), torch.zeros(1, 10000).long()
hidden, weight = torch.zeros(1, 10000, 256), torch.zeros(50257, 256)
soft_targets = torch.full((50257,), 1 / 50257).expand_as(logits)
def run_statement(logits, target, hidden, soft_targets): {}
run_statement(*(tensor[:, :64] for tensor in (logits, target, hidden, soft_targets)))
open("/proc/self/clear_refs", "w").write("5")
before = read_status_kb("VmRSS")
run_statement(logits, target, hidden, soft_targets)
print((read_status_kb("VmHWM") - before) / 1024)
"""


def benchmark_memory(device):
    for name, statement in {
        "`Perplexity.update`": "pm.Perplexity().update(logits, target)",
        "`Entropy.update`": "pm.Entropy().update(logits)",
        "`CrossEntropy.update`, probabilities as target": "pm.CrossEntropy().update(logits, soft_targets)",
        "`linear_token_nll`": "pm.functional.linear_token_nll(hidden, weight, target)",
        "torchmetrics": "torchmetrics.text.Perplexity().update(logits, target)",
    }.items():
        yield {"call": name, "extra memory": f"{run_in_subprocess('-c', MEMORY_SCRIPT.format(statement))[0]:,.0f} MB"}


STARTUP_SCRIPT = """
import time, torch, torchmetrics
logits, target = torch.zeros(64, 50257), torch.zeros(64).long()
start = time.perf_counter()
import ppl_metrics
imported = time.perf_counter()
ppl_metrics.Perplexity().update(logits, target)
print(imported - start, time.perf_counter() - imported)
"""


def benchmark_startup(device):
    with tempfile.TemporaryDirectory() as cache_directory:
        (_, cold), (imported, warm) = (
            run_in_subprocess("-c", STARTUP_SCRIPT, env=os.environ | {"NUMBA_CACHE_DIR": cache_directory})
            for _ in range(2)
        )
    yield {
        "import, after torchmetrics": f"{1e3 * imported:.0f} ms",
        "first call": f"{cold:.2f} s",
        "once cached": f"{warm:.2f} s",
    }
