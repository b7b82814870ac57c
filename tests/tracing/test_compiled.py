"""Tracing under torch.compile adds no error, graph break, graph or buffer."""

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from ppl_metrics import PerplexityCallback, PerplexityMeter
from tests.support.bigram_steps import SUPPORTED_STEPS, zero_losses_in_place
from tests.support.helpers import approx, compute_reference_ppl, measure_peak_growth_mb
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    make_tokens,
    make_trainer,
    return_logits,
    run_fit,
)
from tests.support.tracing import ModelCollection, assert_metrics_match, compute_ce, make_padded_ids, trace_step

DATA = make_tokens(10)


class InnerModule(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.table, self.step = Bigram().table, step

    def forward(self, x, y):
        return self.step(self.table, x, y)


def make_compiled_module(scope, step, **options):
    if scope == "model":
        return torch.compile(Bigram(step), **options)
    if scope == "embedding":
        module = Bigram(step)
        module.table = torch.compile(module.table, **options)
        return module
    module = Bigram(lambda m, x, y: m.inner(x, y))
    module.inner = torch.compile(InnerModule(step), **options)
    if scope == "function":
        module.inner = InnerModule(step)
        module.step = torch.compile(module.step, **options)
    return module


def pop_compile_counts():
    """Return the number of graphs and of graph breaks, and reset the compiler."""
    counts = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    torch.compiler.reset()
    counters.clear()
    return counts


@pytest.mark.parametrize(
    ("scope", "name", "options"),
    [
        *((scope, "shared module", {}) for scope in ("model", "embedding", "inner", "function")),
        *(
            ("inner", name, {})
            for name in (
                "smoothed",
                "nll_loss",
                "time chunks",
                "multiplied by mask",
                "indexed by a mask",
                "linear",
                "manual",
                "functional.cross_entropy",
            )
        ),
        ("model", "time-major", {"interval": 0.9}),
    ],
)
def test_compile_adds_no_graph_or_graph_break(scope, name, options):
    if name not in SUPPORTED_STEPS:
        pytest.skip("this torch has no such loss")
    step = (
        (lambda m, x, y: F.linear_cross_entropy(m(x).flatten(0, 1), torch.eye(11), y.flatten()))
        if name == "linear"
        else SUPPORTED_STEPS[name]
    )
    data, counts = make_tokens(24), []
    stages = ["train", "val"] if name in ("shared module", "multiplied by mask", "time chunks", "manual") else ["train"]
    trainer_options = {"max_epochs": 2, "limit_val_batches": None if "val" in stages else 0}
    for callback in (LambdaCallback(), PerplexityCallback(**options)):
        pop_compile_counts()
        trainer = run_fit(make_compiled_module(scope, step, backend="aot_eager"), data, callback, **trainer_options)
        counts.append(pop_compile_counts())
    assert counts[0] == counts[1]
    assert_logged(trainer, *(compute_expected_metrics(stage, *data) for stage in stages))


def test_compiled_python_methods_of_tensor_are_replayed():
    def compute_loss(logits, y):
        nll = compute_ce(logits, y.flatten().unflatten(0, (2, -1)), reduction="none").unflatten(0, y.shape)
        negated = 0 - nll[:, 1:]
        return 1 / 2 ** negated.mean(), nll.norm() ** 2

    torch.compiler.reset()
    (x, y), model, meter = DATA, Bigram(), PerplexityMeter()
    with meter.watch(DATA) as step:
        step.outputs, _ = compile_fullgraph(compute_loss)(model(x), y)
    assert meter.compute()["ppl"].item() == approx(compute_reference_ppl(model(x)[:, 1:], y[:, 1:]))


def scale_token_losses(logits, y, fraction):
    return (compute_ce(logits, y, reduction="none") * (1 - fraction)).sum()


def scale_loss_after_graph_break(logits, y, fraction):
    weight = 1 - fraction
    loss = compute_ce(logits, y)
    torch._dynamo.graph_break()
    return loss * weight


@pytest.mark.parametrize("compute_loss", [scale_token_losses, scale_loss_after_graph_break])
def test_compiled_scheduled_weight_adds_no_graph_and_skips_batch_at_zero(compute_loss):
    (x, y), counts = make_tokens(20), []
    for callback in (LambdaCallback(), PerplexityCallback()):
        pop_compile_counts()
        compiled = torch.compile(compute_loss, backend="aot_eager")
        module = Bigram(lambda m, x, y, compiled=compiled: compiled(m(x), y, m.global_step / 4))
        trainer = run_fit(module, (x, y), callback, limit_val_batches=0)
        counts.append(pop_compile_counts())
    assert counts[0] == counts[1]
    assert_logged(trainer, compute_expected_metrics("train", x[:16], y[:16]))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_compiled_loss_called_per_chunk(reduction):
    pop_compile_counts()
    compiled_loss = torch.compile(
        lambda logits, y: compute_ce(logits, y, reduction=reduction).sum(),
        backend="aot_eager",
        dynamic=False,
        fullgraph=True,
    )
    module = Bigram(lambda m, x, y: sum(map(compiled_loss, m(x).flatten(0, 1).chunk(12), y.flatten().chunk(12))))
    data = make_tokens(8)
    assert_logged(run_fit(module, data, limit_val_batches=0), compute_expected_metrics("train", *data))
    assert pop_compile_counts()[0] <= 2


@pytest.mark.parametrize("name", ["module", "checkpoint"])
def test_compiled_loss_rejected_when_untraceable(name):
    pop_compile_counts()
    with pytest.raises(ValueError, match="in compiled code"):
        run_fit(make_compiled_module("inner", SUPPORTED_STEPS[name], backend="aot_eager"), DATA)


def test_compiled_mask_assignment_is_traced_or_rejected():
    """Only some torch versions dispatch the assignment to the mode, so the step is either exact or rejected."""
    pop_compile_counts()
    try:
        trainer = run_fit(make_compiled_module("inner", zero_losses_in_place, backend="aot_eager"), DATA)
    except ValueError as error:
        assert "cannot be traced" in str(error)  # noqa: PT017
    else:
        assert_logged(trainer, compute_expected_metrics("train", *DATA))


def test_inductor_training_is_bit_identical():
    weights = []
    for callback in (LambdaCallback(), PerplexityCallback()):
        pop_compile_counts()
        module = make_compiled_module("inner", SUPPORTED_STEPS["smoothed"])
        module.lr = 0.5
        trainer = run_fit(module, make_tokens(4), callback, limit_val_batches=0)
        weights.append(module.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert_logged(trainer, compute_expected_metrics("train", *make_tokens(4)))


def test_compile_adds_no_graph_with_dynamic_lengths_counters_and_step_outputs():
    def step(module, x, y):
        module.token_count += (y != -100).sum()
        y = y.clone().narrow(dim=1, start=0, length=x.shape[1])
        y[:, x.shape[1] - 1 :] += 0
        outputs = return_logits(module, x[:, : y.shape[1]], y[:, : x.shape[1]])
        module.total_loss += outputs["loss"].detach()
        return outputs

    batches, counts = [make_tokens(3, length, seed=length) for length in (5, 5, 7, 9, 4)], []
    for callback in (LambdaCallback(), PerplexityCallback(interval=0.9)):
        pop_compile_counts()
        module = Bigram(torch.compile(step, backend="aot_eager", fullgraph=True))
        module.token_count, module.total_loss = torch.tensor(0), torch.tensor(0.0)
        trainer = make_trainer(callback)
        trainer.fit(module, torch.utils.data.DataLoader(batches, None))
        counts.append(pop_compile_counts())
    assert counts[0] == counts[1]
    assert_logged(
        trainer, compute_expected_metrics("train", *(torch.cat(column, 1) for column in zip(*batches, strict=True)))
    )


class DoubleFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, ids):
        ctx.save_for_backward(ids.contiguous().view(-1))
        return 2 * hidden

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient, None


def apply_flex_attention(hidden, ids, make_mask, attend):
    mask = make_mask(lambda b, h, q, k: (q >= k) & (ids[b, q] >= ids[b, k]), len(ids), None, 128, 128, device="cpu")
    return attend(*[F.pad(hidden, (0, 5))[:, None]] * 3, block_mask=mask)[:, 0, :, :11]


def apply_masked_attention(hidden, ids):
    return (hidden @ hidden.mT).masked_fill(ids[:, None, :].contiguous() == 3, -9.0).softmax(-1) @ hidden


def compile_fullgraph(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.filterwarnings("ignore:.*flex_attention")
@pytest.mark.parametrize("name", ["autograd.Function", "FlexAttention", "checkpoint"])
def test_compiled_subgraph_runs_untraced(name):
    masked_attention = compile_fullgraph(apply_masked_attention, "inductor")
    layers = {
        "autograd.Function": compile_fullgraph(lambda hidden, ids: DoubleFunction.apply(hidden, ids)),
        "FlexAttention": lambda *args: apply_flex_attention(
            *args, compile_fullgraph(create_block_mask), compile_fullgraph(flex_attention)
        ),
        "checkpoint": lambda *args: checkpoint(masked_attention, *args, use_reentrant=False),
    }
    torch.compiler.reset()
    (x, y), model, meter = make_tokens(2, 128), Bigram(), PerplexityMeter()
    with torch.set_grad_enabled(name != "FlexAttention"):  # FlexAttention has no CPU backward
        with meter.watch((x, y)):
            logits = layers[name](model(x), x)
            loss = compute_ce(logits, y)
        if loss.requires_grad:
            loss.backward()
        assert torch.equal(logits, layers[name](model(x), x))
    assert meter.compute()["ppl"].item() == approx(compute_reference_ppl(logits, y))


def test_compiled_teacher_is_excluded():
    torch.compiler.reset()
    models, ids = ModelCollection(), make_padded_ids()
    step = compile_fullgraph(
        lambda: F.mse_loss(models.student(ids[:, :-1]), models.teacher(ids[:, :-1], ids[:, 1:])[0])
    )
    for mode in (torch.enable_grad, torch.no_grad):
        with pytest.raises(ValueError, match="do not come from a module that is being trained"):
            trace_step(step, ids, mode)
    teacher = torch.compile(models.teacher, backend="aot_eager")
    metrics = trace_step(
        lambda: (teacher(ids[:, :-1], ids[:, 1:]), models.student(ids[:, :-1], ids[:, 1:])), ids, torch.no_grad
    )
    assert_metrics_match(metrics, models.student(ids[:, :-1]), ids[:, 1:])


def test_compiled_outputs_are_cloned():
    """The backend writes the outputs of every call into the same memory, as a CUDA graph does."""

    def compile_with_static_outputs(graph, example_inputs):
        outputs = []

        def run(*inputs):
            with torch._C.DisableTorchFunction():
                new_outputs = graph(*inputs)
                outputs[:] = outputs or [output.clone() for output in new_outputs]
                return [old.copy_(new).view_as(old) for old, new in zip(outputs, new_outputs, strict=True)]

        return run

    torch.compiler.reset()
    models, ids = ModelCollection(), make_padded_ids()
    loss = torch.compile(lambda x, y: models.student(x, y)[1], backend=compile_with_static_outputs, dynamic=False)
    metrics = trace_step(lambda: sum(loss(row[:-1], row[1:]).clone() for row in ids), ids, torch.no_grad)
    assert_metrics_match(metrics, models.student(ids[:, :-1]), ids[:, 1:])


def test_inductor_allocates_no_extra_logits_buffer():
    setup = """
import contextlib, torch.nn.functional as F
hidden, weight = torch.randn(1024, 8).bfloat16(), torch.randn(50000, 8).bfloat16().requires_grad_()
target, meter = torch.randint(50000, (1024,)), pm.PerplexityMeter(accuracy=True, entropy=True)
loss = torch.compile(lambda: F.cross_entropy(F.linear(hidden, weight).float(), target))
def step():
    with {}:
        value = loss()
    value.backward()
step()
"""
    traced_mb, baseline_mb = (
        measure_peak_growth_mb(setup.format(context), "step()")
        for context in ("meter.watch(target)", "contextlib.nullcontext()")
    )
    assert traced_mb < max(baseline_mb, 98) + 20  # the logits use 98 MB, though Linux sometimes reports less
