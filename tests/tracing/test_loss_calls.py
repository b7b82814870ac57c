"""Probabilities passed as logits, updates of a metric beside the loss, and teachers in a step without gradients."""

import pytest
import torch
from torch import nn

from ppl_metrics import Perplexity, PerplexityMeter, UnsupportedStepError, functional
from tests.support.simulated_device import DEVICE, simulate_accelerator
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


def run_watched(meter, step, ids=IDS, **step_fields):
    with meter.watch(ids, **step_fields) as traced_step:
        traced_step.outputs = step(ids[:, :-1], ids[:, 1:])


def evaluate(step, model):
    meter = PerplexityMeter()
    with torch.no_grad():
        run_watched(meter, step, model=model)
    return compute_meter_metrics(meter)


PROBABILITY_STEPS = {
    "cross_entropy": lambda scores, y: compute_ce(scores, y, ignore_index=PAD),
    "classes on axis 1": lambda scores, y: nn.functional.cross_entropy(scores.mT, y, ignore_index=PAD),
    "returned": lambda scores, y: {"logits": scores, "target": y, "mask": y != PAD},
}


@pytest.mark.parametrize("name", [*PROBABILITY_STEPS, "update"])
def test_probabilities_rejected_in_every_batch_without_sync(name, monkeypatch):
    meter, model = PerplexityMeter(stage="val"), CausalModel()
    with simulate_accelerator(monkeypatch) as device:
        ids, sync_counts = IDS.to(DEVICE), []
        model.to(DEVICE)
        for _ in range(3):
            if name == "update":
                meter.update(model(ids[:, :-1]).softmax(-1), ids[:, 1:])
            else:
                run_watched(meter, lambda x, y: PROBABILITY_STEPS[name](model(x).softmax(-1), y), ids)
            sync_counts.append(device.sync_count)
        epoch = meter.sync_ranks().epoch
    assert len(set(sync_counts)) == 1
    assert epoch.counts["unread_batches"] == 3
    assert "probabilities" in epoch.errors[0].message


def test_logits_accepted_after_rejected_probabilities():
    meter, model = PerplexityMeter(), CausalModel()
    with pytest.raises(UnsupportedStepError, match="found probabilities"):
        run_watched(meter, lambda x, y: compute_ce(model(x).softmax(-1), y, ignore_index=PAD))
    run_watched(meter, lambda x, y: compute_ce(model(x), y, ignore_index=PAD))
    assert_metrics_match(compute_meter_metrics(meter), model(IDS[:, :-1]), IDS[:, 1:])


def test_compiled_probabilities_rejected():
    model = CausalModel()
    step = torch.compile(lambda x, y: compute_ce(model(x).softmax(-1), y), backend="aot_eager", fullgraph=True)
    with pytest.raises(UnsupportedStepError, match="found probabilities"):
        run_watched(PerplexityMeter(), step)


@parametrize_grad_mode
@pytest.mark.parametrize("method", ["update", "forward"])
def test_metric_update_beside_loss_is_excluded(method, mode):
    model, metric = CausalModel(), Perplexity()

    def step():
        logits, y = model(IDS[:, :-1]), IDS[:, 1:]
        getattr(metric, method)(logits, y, mask=y > 12)
        compute_ce(logits, y, ignore_index=PAD).item()

    assert_metrics_match(trace_step(step, IDS, mode), model(IDS[:, :-1]), IDS[:, 1:])


def test_compiled_metric_update_beside_loss_is_excluded():
    model, metric = CausalModel(), Perplexity()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x, y):
        logits = model(x)
        metric.update(logits * 2, y)
        return compute_ce(logits, y, ignore_index=PAD)

    assert_metrics_match(evaluate(step, model), model(IDS[:, :-1]), IDS[:, 1:])


@pytest.mark.parametrize("compute_other", [Perplexity(PAD), functional.cross_entropy], ids=["metric", "function"])
def test_second_loss_from_package_rejected(compute_other):
    model = CausalModel()
    with pytest.raises(UnsupportedStepError, match="Expected one token-level loss"):
        evaluate(lambda x, y: compute_ce(model(x), y, ignore_index=PAD) + compute_other(2 * model(x), y), model)


class FrozenBackbone(nn.Linear):
    def __init__(self):
        super().__init__(VOCAB_SIZE, VOCAB_SIZE)
        self.requires_grad_(False)

    def forward(self, embeddings, labels=None):
        logits = super().forward(embeddings)
        return logits if labels is None else compute_ce(logits, labels, ignore_index=PAD)


@pytest.mark.parametrize("transform", [lambda embeddings: embeddings, lambda embeddings: 3 * embeddings])
def test_frozen_backbone_behind_trainable_embeddings_is_scored(transform):
    model = nn.ModuleDict({"embedding": CausalModel(), "backbone": FrozenBackbone()})
    metrics = evaluate(lambda x, y: model.backbone(transform(model.embedding(x)), y), model)
    assert_metrics_match(metrics, model.backbone(transform(model.embedding(IDS[:, :-1]))), IDS[:, 1:])


@pytest.mark.parametrize("requires_grad", [True, False])
def test_teacher_outside_model_is_excluded_before_training(requires_grad):
    student, teacher = CausalModel().requires_grad_(requires_grad), CausalModel()
    metrics = evaluate(lambda x, y: teacher(x, y)[1] + student(x, y)[1], student)
    assert_metrics_match(metrics, student(IDS[:, :-1]), IDS[:, 1:])
    with pytest.raises(UnsupportedStepError, match="a module that is being trained"):
        evaluate(lambda x, y: teacher(x, y)[1] + student(x).mean(), student)


def test_wrapper_and_replaced_submodule_are_not_teachers():
    model, meter = nn.ModuleDict({"encoder": CausalModel(), "decoder": CausalModel()}), PerplexityMeter()

    def step(x, y):
        model.encoder(x)
        return compute_ce(nn.Sequential(model.decoder)(x), y, ignore_index=PAD)

    for _ in range(2):
        model.decoder = CausalModel()
        meter.reset()
        with torch.no_grad():
            run_watched(meter, step, model=model)
        assert_metrics_match(compute_meter_metrics(meter), model.decoder(IDS[:, :-1]), IDS[:, 1:])
