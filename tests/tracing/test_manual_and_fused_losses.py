"""Detection of manual losses and fused losses."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ppl_metrics import PerplexityMeter, functional
from ppl_metrics.scoring import linear
from ppl_metrics.tracing import fused_losses
from tests.support.helpers import ROOT, approx, compute_reference_nll, run_python
from tests.support.manual_losses import MANUAL_LOSSES, gather_log_probs
from tests.support.tracing import (
    PAD,
    VOCAB_SIZE,
    CausalModel,
    assert_metrics_match,
    compute_ce,
    compute_meter_metrics,
    make_padded_ids,
    parametrize_grad_mode,
    trace_step,
)

IDS = make_padded_ids()
X, Y = IDS[:, :-1], IDS[:, 1:]


@parametrize_grad_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MANUAL_LOSSES)
def test_manual_loss_matches_reference(name, dtype, mode):
    model, batch = CausalModel().to(dtype), {"ids": IDS, "group": torch.arange(6) % 2}
    metrics = trace_step(
        lambda: MANUAL_LOSSES[name](model(IDS[:, :-1]), IDS[:, 1:]), batch, mode, group_by="group", accuracy=True
    )
    assert_metrics_match(metrics, model(X), Y)
    assert_metrics_match(metrics, model(X[::2]), Y[::2], suffix="/0")
    assert metrics["accuracy"] == approx((model(X).argmax(-1) == Y)[Y != PAD].double().mean().item())


def test_functional_cross_entropy_with_shift():
    model = CausalModel()
    metrics = trace_step(
        lambda: functional.cross_entropy(model(IDS), IDS, PAD, shift=True).backward(), IDS, by_position=True
    )
    assert_metrics_match(metrics, model(X), Y)
    assert metrics["ce_position/1-1"] == approx(compute_reference_nll(model(X[:, 0]), Y[:, 0]).mean())


def test_manual_loss_is_grouped_with_other_loss_calls():
    model = CausalModel()

    def step(scale):
        return compute_ce(model(X), Y, ignore_index=PAD) - (gather_log_probs(scale * model(X), Y) * (Y != PAD)).mean()

    assert_metrics_match(trace_step(lambda: step(1), IDS), model(X), Y)
    with pytest.raises(ValueError, match="one token-level loss in the step, but found 2"):
        trace_step(lambda: step(2), IDS)


@parametrize_grad_mode
def test_dpo_loss_rejected_despite_unused_call_on_same_logits(mode):
    model = CausalModel()
    with pytest.raises(ValueError, match="both positive and negative token weights"):
        trace_step(
            lambda: (compute_ce(logits := model(X), Y, ignore_index=PAD), compute_dpo_loss(logits, Y)), IDS, mode
        )


@parametrize_grad_mode
def test_gather_ignored_when_not_a_loss(mode):
    model = CausalModel()

    def step():
        logits = model(X)
        logits.gather(-1, Y[..., None]).square().mean()
        gather_log_probs(logits, Y).exp().mean().item()
        torchmetrics.functional.text.perplexity(logits, Y)
        return compute_ce(logits, Y, ignore_index=PAD)

    assert_metrics_match(trace_step(step, IDS, mode), model(X), Y)


@parametrize_grad_mode
def test_manual_loss_with_tagger_requires_loss_call(mode):
    model, tagger = CausalModel(), nn.Linear(VOCAB_SIZE, 3)

    def step():
        return compute_ce(tagger(model(X)), Y % 3) - (gather_log_probs(model(X), Y) * (Y != PAD)).mean()

    with pytest.raises(ValueError, match=r"one token-level loss in the step, but found 2(.|\n)*1: a manual `gather`"):
        trace_step(step, IDS, mode)
    assert_metrics_match(trace_step(step, IDS, mode, loss_call=1), model(X), Y)


def compute_dpo_loss(logits, y):
    chosen, rejected = (gather_log_probs(logits, y) * (y != PAD)).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


@parametrize_grad_mode
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (compute_dpo_loss, "both positive and negative token weights"),
        (lambda logits, y: -gather_log_probs(logits, logits.argmax(-1)).mean(), "no loss call"),
        (lambda logits, y: logits.gather(-1, y[..., None]).square().mean(), "no loss call"),
        (lambda logits, y: (0.5 * logits.log_softmax(-1)).gather(-1, y[..., None]).mean(), "no loss call"),
    ],
)
def test_gather_rejected_when_not_an_nll(step, message, mode):
    model = CausalModel()
    with pytest.raises(ValueError, match=message):
        trace_step(lambda: step(model(IDS[:, :-1]), IDS[:, 1:]), IDS, mode)


def test_loss_call_selects_chosen_or_rejected_sequences():
    model, batch = CausalModel(), {"chosen": IDS, "rejected": make_padded_ids(seed=1)}

    def step():
        chosen, rejected = (
            (gather_log_probs(model(ids[:, :-1]), ids[:, 1:]) * (ids[:, 1:] != PAD)).sum(1) for ids in batch.values()
        )
        F.logsigmoid(chosen - rejected).mean().neg().backward()

    for index, ids in enumerate(batch.values()):
        assert_metrics_match(trace_step(step, batch, loss_call=index), model(ids[:, :-1]), ids[:, 1:])


class OpaqueLoss(nn.Module):
    """An untraceable loss module, computed in NumPy. The detector does not know the `hidden_scale` setting."""

    def __init__(self, ignore_index=PAD, shifts=False, logit_scale=1.0, hidden_scale=1.0):
        super().__init__()
        self.ignore_index, self.shifts = ignore_index, shifts
        self.logit_scale, self.hidden_scale = logit_scale, hidden_scale

    def forward(self, *tensors):
        with torch._C.DisableTorchFunction():
            *floats, target = tensors
            logits = floats[0] if len(floats) == 1 else floats[1] @ floats[0].T
            if self.shifts:
                logits, target = logits[:, :-1], target[:, 1:]
            mask = target != self.ignore_index
            loss = compute_reference_nll(logits * self.logit_scale * self.hidden_scale, target)[mask.numpy()].mean()
            if len(floats) == 1:
                floats[0].detach().numpy()[...] = 0  # a kernel overwrites the logits with their gradient
        return torch.tensor(loss, dtype=torch.float32) + 0 * floats[-1].sum()


@parametrize_grad_mode
@pytest.mark.parametrize("options", [{}, {"shifts": True}, {"logit_scale": 0.5}])
def test_fused_loss_that_overwrites_logits(options, mode):
    model, loss, meter = CausalModel(), OpaqueLoss(**options), PerplexityMeter(by_position=True)
    for _ in range(2):
        with mode(), meter.watch(IDS):
            loss(model(IDS), IDS) if loss.shifts else loss(model(IDS[:, :-1]), IDS[:, 1:])
    logits = model(X) * loss.logit_scale
    assert_metrics_match(compute_meter_metrics(meter), logits.repeat(2, 1, 1), Y.repeat(2, 1))
    assert compute_meter_metrics(meter)["ce_position/1-1"] == approx(
        compute_reference_nll(logits[:, 0], Y[:, 0]).mean()
    )


def test_fused_loss_rejected_when_value_differs():
    model = CausalModel()
    with pytest.raises(ValueError, match="no loss call"):
        trace_step(lambda: OpaqueLoss(hidden_scale=2)(model(X), Y), IDS)


def count_matmuls(step):
    with torch.profiler.profile() as profile:
        step()
    return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())


def test_fused_mean_skips_matmul_between_verifications(monkeypatch):
    monkeypatch.setattr(fused_losses, "VERIFICATION_INTERVAL", 4)
    model, weight = CausalModel(), nn.Parameter(torch.randn(VOCAB_SIZE, VOCAB_SIZE))
    loss, meter = OpaqueLoss(), PerplexityMeter()

    def step():
        with meter.watch(IDS):
            loss(weight, model(IDS[:, :-1]).flatten(0, 1), IDS[:, 1:].flatten())

    assert [count_matmuls(step) > 1 for _ in range(8)] == [True, False, False, False] * 2
    loss.hidden_scale = 2
    with pytest.raises(ValueError, match="no longer matches"):
        step()
    assert_metrics_match(compute_meter_metrics(meter), (model(X) @ weight.T).repeat(8, 1, 1), Y.repeat(8, 1))


@pytest.mark.filterwarnings("ignore:.*marks as padding")
def test_fused_mean_unused_when_it_includes_padding():
    model, weight = CausalModel(), nn.Parameter(torch.randn(VOCAB_SIZE, VOCAB_SIZE))
    loss, meter = OpaqueLoss(-100), PerplexityMeter()
    batches = [IDS.clamp(min=1), IDS.clamp(min=1), IDS, IDS]
    for ids in batches:
        with meter.watch({"input_ids": ids, "attention_mask": ids != PAD}):
            loss(weight, model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    ids = torch.cat(batches)
    assert_metrics_match(compute_meter_metrics(meter), model(ids[:, :-1]) @ weight.T, ids[:, 1:])


@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs Liger")
def test_liger_kernels_in_subprocess():
    environment = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    test_path = ROOT / "tests" / "tracing" / "liger_checks.py"
    run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", test_path, **environment)


class SoftcapLinearLoss(nn.Module):
    """An untraceable loss module with the interface of Liger's fused linear loss."""

    ignore_index = PAD

    def __init__(self, softcap, label_smoothing):
        super().__init__()
        self.softcap, self.label_smoothing = softcap, label_smoothing

    def compute_logits(self, weight, hidden):
        logits = hidden.double() @ weight.double().T
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits

    def forward(self, weight, hidden, target):
        with torch._C.DisableTorchFunction():
            logits = self.compute_logits(weight, hidden)
            return compute_ce(logits, target, ignore_index=PAD, label_smoothing=self.label_smoothing).float()


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_fused_head_scored_in_one_pass(softcap, label_smoothing, monkeypatch):
    monkeypatch.setattr(linear, "TILE_BYTES", 40_000)
    weight, hidden = nn.Parameter(torch.randn(1001, 8)), torch.randn(*Y.shape, 8, requires_grad=True)
    loss, meter = SoftcapLinearLoss(softcap, label_smoothing), PerplexityMeter(accuracy=True, entropy=True)
    logits = loss.compute_logits(weight, hidden).detach()
    target = torch.where(Y % 2 == 1, logits.argmax(-1), Y)

    for _ in range(2):  # the first step verifies the hypothesis
        with FlopCounterMode(display=False) as counter, meter.watch(target):
            loss(weight, hidden, target)
        assert counter.get_total_flops() <= 2 * (
            2 * hidden.numel() * len(weight)
        )  # one matmul by the module and one by the meter
    rows, ids = logits[target != PAD], target[target != PAD]
    expected = {
        "ce": compute_reference_nll(rows, ids).mean(),
        "accuracy": (rows.argmax(-1) == ids).double().mean().item(),
        "entropy": torch.special.entr(rows.softmax(-1)).sum(-1).mean().item(),
    }
    assert {key: compute_meter_metrics(meter)[key] for key in expected} == approx(expected)
