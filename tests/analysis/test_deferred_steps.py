"""The steps that an adapter's meter analyzes in groups, after their batches may have changed."""

import gc
import weakref

import pytest
import torch

from ppl_metrics import PerplexityCallback, PerplexityMeter, PerplexityWarning, UnsupportedStepError
from ppl_metrics.analysis.step_analysis import StepAnalysis
from ppl_metrics.meter import ANALYSIS_INTERVAL
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    make_loader,
    make_tokens,
    make_trainer,
)
from tests.support.tracing import (
    VOCAB_SIZE,
    CausalModel,
    assert_metrics_match,
    compute_ce,
    compute_meter_metrics,
    make_padded_ids,
)

STEP_COUNT = 2 * ANALYSIS_INTERVAL + 7


def run_step(meter, model, batch):
    with meter.watch(batch) as step:
        logits = model(batch["ids"][:, :-1])
        step.outputs = compute_ce(logits, batch["ids"][:, 1:])
    return logits, step.outputs


@pytest.fixture
def analyzed_steps(monkeypatch):
    analyses, build_token_batch = [], StepAnalysis.build_token_batch
    monkeypatch.setattr(StepAnalysis, "build_token_batch", lambda self: analyses.append(1) or build_token_batch(self))
    return analyses


def test_deferred_steps_are_exact_if_the_batch_buffers_are_reused():
    meter, model = PerplexityMeter(stage="train", group_by="domain"), CausalModel()
    ids = torch.stack([make_padded_ids(seed=seed) for seed in range(STEP_COUNT)])
    domains = torch.randint(2, ids.shape[:2])
    batch = {"ids": ids[0].clone(), "attention_mask": ids[0] != 0, "domain": domains[0].clone()}
    for step_ids, step_domains in zip(ids, domains, strict=True):
        for name, values in (("ids", step_ids), ("attention_mask", step_ids != 0), ("domain", step_domains)):
            batch[name].copy_(values)
        run_step(meter, model, batch)[1].detach().zero_()
    metrics = compute_meter_metrics(meter)
    assert_metrics_match(metrics, model(ids[..., :-1]), ids[..., 1:])
    assert_metrics_match(metrics, model(ids[domains == 1][:, :-1]), ids[domains == 1][:, 1:], suffix="/1")


def test_deferred_steps_are_limited_in_number_and_keep_no_activations(analyzed_steps):
    meter, model, weak_references, deferred_counts = PerplexityMeter(stage="train"), CausalModel(), [], []
    for step_count in range(1, STEP_COUNT + ANALYSIS_INTERVAL):
        weak_references += map(weakref.ref, run_step(meter, model, {"ids": make_padded_ids()}))
        deferred_counts.append(step_count - len(analyzed_steps))
    gc.collect()
    assert max(deferred_counts) == ANALYSIS_INTERVAL
    assert deferred_counts[-1] > 0
    assert not any(reference() is not None for reference in weak_references)


def test_large_batch_is_not_deferred(analyzed_steps):
    meter, model = PerplexityMeter(stage="train"), CausalModel()
    for _ in range(STEP_COUNT):
        run_step(meter, model, {"ids": make_padded_ids(), "audio": torch.zeros(6, 1 << 16, dtype=torch.int16)})
    assert len(analyzed_steps) == STEP_COUNT


def test_exported_state_includes_deferred_steps():
    meter, restored, model = PerplexityMeter(stage="train"), PerplexityMeter(stage="train"), CausalModel()
    ids = torch.randint(1, VOCAB_SIZE, (STEP_COUNT, 4, 9))
    for step_ids in ids:
        run_step(meter, model, {"ids": step_ids})
    restored.import_state(meter.export_state())
    assert_metrics_match(compute_meter_metrics(restored), model(ids[..., :-1]), ids[..., 1:])


def test_meter_without_stage_raises_in_the_unsupported_step():
    meter, model, ids = PerplexityMeter(), CausalModel(), make_padded_ids()
    for _ in range(STEP_COUNT):
        run_step(meter, model, {"ids": ids})
    with pytest.raises(UnsupportedStepError, match="24 classes"), meter.watch({"ids": ids}):
        compute_ce(model(ids).repeat(1, 1, 2), ids)


def test_callback_counts_an_unsupported_step_that_was_deferred():
    x, y = make_tokens(4 * STEP_COUNT)
    rejected_index = STEP_COUNT - 3

    def step(module, x, y):
        if module.global_step == rejected_index:
            return compute_ce(module(x).mean(1)[:, :2], torch.zeros(len(x), dtype=torch.long))
        return compute_mean_loss(module, x, y)

    trainer = make_trainer(PerplexityCallback(), limit_val_batches=0)
    with pytest.warns(PerplexityWarning, match=f"batch {rejected_index}"):
        trainer.fit(Bigram(step), make_loader(x, y))
    is_counted = torch.arange(len(x)) // 4 != rejected_index
    assert_logged(trainer, compute_expected_metrics("train", x[is_counted], y[is_counted]), {"train_unread_batches": 1})
