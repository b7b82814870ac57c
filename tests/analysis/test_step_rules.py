"""Returned mappings, skipped batches, detached weights and the cost of many loss calls."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F

from ppl_metrics import PerplexityMeter, UnsupportedStepError
from tests.support.tracing import (
    PAD,
    CausalModel,
    assert_metrics_match,
    compute_ce,
    compute_meter_metrics,
    compute_token_losses,
    make_padded_ids,
    parametrize_grad_mode,
    trace_step,
)

IDS = make_padded_ids()
FULL_IDS = make_padded_ids(seed=1).clamp(min=1)
X, Y = IDS[:, :-1], IDS[:, 1:]


def run_steps(step, batches, model, **step_fields):
    """Return the metrics after `step(logits, target)` has run on each batch."""
    meter = PerplexityMeter()
    for ids in batches:
        with meter.watch(ids, **step_fields) as traced_step:
            traced_step.outputs = step(model(ids[:, :-1]), ids[:, 1:])
    return compute_meter_metrics(meter)


def compute_loss(logits, y, **options):
    return compute_ce(logits, y, ignore_index=PAD, **options)


def compute_masked_loss(logits, y):
    return (compute_token_losses(logits, y) * (y != PAD)).sum() / (y != PAD).sum()


WRONG_OUTPUTS = {
    "no mask": lambda logits, y: {"logits": logits, "target": y},
    "inverted mask": lambda logits, y: {"logits": logits, "target": y, "mask": y == PAD},
    "other logits": lambda logits, y: {"logits": logits * 1.1, "target": y.masked_fill(y == PAD, -100)},
    "classifier": lambda logits, y: {"logits": logits[:, 0, :3], "target": y[:, 0] % 3},
    "nll of the batch": lambda logits, y: {"nll": torch.tensor([3.0])},
}


@pytest.mark.parametrize("is_traced_step", [False, True])
@pytest.mark.parametrize("loss_function", [compute_loss, compute_masked_loss])
@pytest.mark.parametrize("name", WRONG_OUTPUTS)
def test_extracted_outputs_that_disagree_are_rejected(name, loss_function, is_traced_step):
    def step(logits, y):
        return {"loss": loss_function(logits, y), **WRONG_OUTPUTS[name](logits, y)}

    with pytest.raises(UnsupportedStepError, match=r"to agree with|its loss ignores|one entry per token"):
        run_steps(step, [IDS], CausalModel(), extract=lambda outputs: outputs, is_traced_step=is_traced_step)


@pytest.mark.parametrize("is_traced_step", [False, True])
def test_outputs_with_padding_are_rejected_after_unpadded_batches(is_traced_step):
    def step(logits, y):
        return {"loss": compute_loss(logits, y), "logits": logits, "target": y, "mask": y >= 0}

    model = CausalModel()
    metrics = run_steps(step, [FULL_IDS], model, is_traced_step=is_traced_step)
    assert_metrics_match(metrics, model(FULL_IDS[:, :-1]), FULL_IDS[:, 1:])
    with pytest.raises(UnsupportedStepError, match="its loss ignores"):
        run_steps(step, [FULL_IDS] * 3 + [IDS], model, is_traced_step=is_traced_step)


@pytest.mark.filterwarnings("ignore::ppl_metrics.PerplexityWarning")
def test_extracted_outputs_without_mask_exclude_padding():
    model, meter = CausalModel(), PerplexityMeter()
    with meter.watch({"input_ids": IDS, "attention_mask": IDS != PAD}, extract=lambda outputs: outputs) as step:
        logits, y = model(X), IDS[:, 1:]
        step.outputs = {"loss": compute_ce(logits, y), "logits": logits, "target": y}
    assert_metrics_match(compute_meter_metrics(meter), model(X), Y)


def return_smoothed_nll(logits, y):
    nll = compute_loss(logits, y, label_smoothing=0.1, reduction="none").view_as(y)
    return {"loss": nll.mean(), "nll": nll, "mask": y != PAD}


def return_mean_nll(logits, y, token_count=None, **options):
    loss = compute_loss(logits, y, **options)
    return {"loss": loss, "mean_nll": loss, "tokens": token_count or (y != PAD).sum()}


@pytest.mark.parametrize(
    "step",
    [
        return_smoothed_nll,
        lambda logits, y: return_mean_nll(logits, y, reduction="sum"),
        lambda logits, y: return_mean_nll(logits, y, token_count=y.numel()),
        lambda logits, y: return_mean_nll(logits, y, token_count=len(y)),
    ],
)
def test_returned_losses_that_disagree_with_call_are_rejected(step):
    with pytest.raises(UnsupportedStepError, match=r"to agree with|its loss ignores|Expected `tokens`"):
        run_steps(step, [IDS], CausalModel())


def test_returned_nll_of_mixture_is_accepted():
    model, other_model = CausalModel(), CausalModel()

    def step(logits, y):
        log_probs = [-compute_token_losses(component, y) for component in (logits, other_model(X))]
        nll = math.log(2) - torch.logaddexp(*log_probs)
        return {"loss": nll[y != PAD].mean(), "nll": nll, "mask": y != PAD}

    mixture_logits = (model(X).double().softmax(-1) + other_model(X).double().softmax(-1)).log()
    assert_metrics_match(run_steps(step, [IDS], model), mixture_logits, Y)


@pytest.mark.parametrize("batch", [IDS, (IDS, IDS.clone()), {"text": IDS, "keep": (IDS != PAD).long()}])
def test_missing_shift_is_rejected_without_loss(batch):
    meter = PerplexityMeter()
    with pytest.raises(UnsupportedStepError, match="shift=True"), meter.watch(batch) as step:
        step.outputs = {"logits": CausalModel()(IDS), "labels": IDS.masked_fill(IDS == PAD, -100)}


SKIPPED_LOSSES = {
    "zeros": lambda loss: torch.zeros((), requires_grad=True),
    "leaf": lambda loss: torch.tensor(1.0, requires_grad=True),
    "number": lambda loss: 0.0,
    "product": lambda loss: (0 * loss / 4).float(),
    "tensor factor": lambda loss: loss * torch.zeros(()),
}


@parametrize_grad_mode
@pytest.mark.parametrize("scale", [1.0, math.nan])
@pytest.mark.parametrize("name", SKIPPED_LOSSES)
def test_constant_or_zero_loss_skips_batch(name, scale, mode):
    model = CausalModel()
    steps = iter([compute_loss, lambda logits, y: SKIPPED_LOSSES[name](compute_loss(logits * scale, y))])
    with mode():
        metrics = run_steps(lambda logits, y: next(steps)(logits, y), [IDS, FULL_IDS], model)
    assert_metrics_match(metrics, model(X), Y)


@pytest.mark.parametrize("returns_nll", [False, True])
def test_nan_loss_replaced_in_place_skips_batch(returns_nll):
    model, scales = CausalModel(), iter([1.0, math.nan])

    def step(logits, y):
        outputs = return_mean_nll(logits * next(scales), y) if returns_nll else {}
        loss = outputs["loss"] if returns_nll else compute_loss(logits * next(scales), y)
        return {**outputs, "loss": loss.nan_to_num()}

    assert_metrics_match(run_steps(step, [IDS, FULL_IDS], model), model(X), Y)


def test_evaluation_step_with_placeholder_result_is_scored():
    model = CausalModel()
    with torch.no_grad():
        metrics = run_steps(lambda logits, y: (compute_loss(logits, y).item(), torch.zeros(()))[1], [IDS], model)
    assert_metrics_match(metrics, model(X), Y)


def make_filled_targets(y):
    target = torch.zeros_like(y)
    target[y == PAD] = -100
    return target


@pytest.mark.parametrize(
    "make_targets",
    [
        lambda y: torch.where(y == PAD, -100, 0),
        lambda y: torch.arange(y.shape[1]).expand_as(y).masked_fill(y == PAD, -100),
        lambda y: y * 0,
        make_filled_targets,
    ],
)
def test_targets_that_are_not_data_are_rejected(make_targets):
    with pytest.raises(UnsupportedStepError, match="indices, not data"):
        run_steps(lambda logits, y: compute_ce(logits, make_targets(y)), [IDS], CausalModel())


@pytest.mark.parametrize(
    ("use_losses", "message"),
    [
        (lambda nll, y: (nll.mean().item(), nll.numpy()), "outside torch"),
        (lambda nll, y: (nll.mean().item(), nll[y != PAD].tolist()), "outside torch"),
        (lambda nll, y: (nll.sum(1).view(-1, 2).argmin(1) == 0).float().mean().item(), "only compared"),
        (lambda nll, y: ((sums := nll.sum(1))[::2] < sums[1::2]).float().mean(), "only compared"),
    ],
)
def test_losses_used_only_through_numpy_or_comparison_are_rejected(use_losses, message):
    with pytest.raises(UnsupportedStepError, match=message), torch.no_grad():
        trace_step(lambda: use_losses(compute_token_losses(CausalModel()(X), Y), Y), IDS)


@parametrize_grad_mode
@pytest.mark.parametrize(
    "make_weights",
    [
        lambda nll: (-nll).exp().detach(),
        lambda nll: (1 - (-nll.detach()).exp()) ** 2,
        lambda nll: 1 / nll.mean().detach(),
    ],
)
def test_detached_weights_are_constants(make_weights, mode):
    def step(logits, y):
        nll = compute_token_losses(logits, y)
        return (nll * make_weights(nll))[y != PAD].mean()

    model = CausalModel()
    with mode():
        assert_metrics_match(run_steps(step, [IDS], model), model(X), Y)


def test_detached_threshold_weights_are_rejected():
    def step(logits, y):
        nll = compute_token_losses(logits, y)
        return (nll * (nll - 2).relu().detach()).mean()

    with pytest.raises(UnsupportedStepError, match="zero gradient"):
        run_steps(step, [IDS], CausalModel())


def test_group_by_rejects_targets_built_from_lists():
    batch = {"texts": IDS.tolist(), "group": list("aaabbb")}

    def step():
        ids = torch.tensor(sorted(batch["texts"]))
        return compute_loss(CausalModel()(ids[:, :-1]), ids[:, 1:])

    with pytest.raises(UnsupportedStepError, match="row order cannot be verified"):
        trace_step(step, batch, group_by="group")


def compute_running_total(logits, ids):
    total = 0
    for t in range(ids.shape[1]):
        total = total + F.cross_entropy(logits[:, t], ids[:, t])
        total.exp().item()


def compute_repeated_losses(logits, ids):
    return sum(compute_token_losses(logits[:, t], ids[:, 0]).square().mean() for t in range(ids.shape[1]))


def compute_contrastive_losses(logits, ids):
    return sum(compute_token_losses(logits[:, t], torch.arange(2)).mean() for t in range(ids.shape[1]))


@pytest.mark.parametrize("step", [compute_running_total, compute_repeated_losses, compute_contrastive_losses])
def test_analysis_cost_is_linear_in_loss_calls(step):
    def count_python_calls(length):
        ids, events = torch.randint(1, 8, (2, length)), []
        sys.setprofile(lambda frame, event, _: events.append(None) if event == "call" else None)
        try:
            with pytest.raises(UnsupportedStepError):
                trace_step(lambda: step(torch.randn(2, length, 8), ids), ids)
        finally:
            sys.setprofile(None)
        return len(events)

    assert count_python_calls(360) < 2.5 * count_python_calls(180)
