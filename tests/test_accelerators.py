"""The accelerator code path, on a simulated device."""

import contextlib
import gc
import weakref

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.utilities import CombinedLoader

from ppl_metrics import BitsPerByte, Perplexity, PerplexityCallback, PerplexityMeter, PerplexityWarning, functional
from tests.support import simulated_device
from tests.support.bigram_steps import SUPPORTED_STEPS
from tests.support.helpers import approx, compute_reference_ppl
from tests.support.manual_losses import MANUAL_LOSSES
from tests.support.masked_losses import MASKED_LOSSES
from tests.support.mixed_losses import MIXED_LOSSES
from tests.support.models import (
    Bigram,
    CombinedBatchBigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    make_loader,
    make_logit_table,
    make_shifted_step,
    make_tokens,
    make_trainer,
    return_logits,
    return_mean_nll,
    run_fit,
    sum_sub_batch_losses,
)
from tests.support.simulated_device import DEVICE, SimulatedDeviceStrategy
from tests.support.tracing import ModelCollection, compute_ce, compute_meter_metrics, make_padded_ids

NLL_OPTIONS = {"token_bytes": range(11), "group_by": 2, "interval": 0.95, "by_position": True, "worst": 3}
PREDICTION_OPTIONS = {"accuracy": True, "entropy": True}
DATA = (*make_tokens(12), torch.arange(12) % 2)


@pytest.fixture
def accelerator(monkeypatch):
    return lambda: simulated_device.simulate_accelerator(monkeypatch)


def get_metrics(trainer):
    return {key: value.item() for key, value in trainer.callback_metrics.items()}


def measure_batch_costs(accelerator, step, callback):
    """Return the launch and sync counts of each training batch after the first, and the logged metrics."""
    counts = []
    with accelerator() as device:
        counter = LambdaCallback(on_train_batch_end=lambda *_: counts.append((len(device.launches), device.sync_count)))
        trainer = make_trainer(callback, counter, strategy=SimulatedDeviceStrategy(), limit_val_batches=0)
        attention_mask = (DATA[1] != -100).long()
        trainer.fit(AttentionMaskBigram(step), make_loader(*DATA, attention_mask, batch_size=3))
    return torch.tensor(counts).diff(dim=0), get_metrics(trainer)


class AttentionMaskBigram(Bigram):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {0: batch[0], 1: batch[1], 2: batch[2], "attention_mask": batch[3]}

    def training_step(self, batch, batch_idx):
        return self.step(self, batch[0], batch[1])


def return_logits_and_masks(module, x, y):
    attention_mask = (y != -100).long()
    return {**return_logits(module, x, y), "mask": attention_mask, "attention_mask": attention_mask}


def return_token_nll(module, x, y):
    nll = compute_ce(module(x), y, reduction="none").view_as(y)
    return {"loss": nll.mean(), "nll": nll, "target": y}


COMMON_STEPS = {
    name: SUPPORTED_STEPS[name] for name in ("sum", "classes on axis 1", "smoothed", "nll_loss", "multiplied by mask")
}
COMMON_STEPS |= {
    "logits": return_logits,
    "logits and masks": return_logits_and_masks,
    "token losses": return_token_nll,
    "mean": return_mean_nll,
}


@pytest.mark.filterwarnings("error::ppl_metrics.PerplexityWarning")
@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize("name", COMMON_STEPS)
def test_callback_adds_at_most_ten_launches_and_no_sync(name, has_options, accelerator):
    options = (
        {"token losses": NLL_OPTIONS, "mean": {}}.get(name, NLL_OPTIONS | PREDICTION_OPTIONS) if has_options else {}
    )
    baseline_costs, _ = measure_batch_costs(accelerator, COMMON_STEPS[name], LambdaCallback())
    traced_costs, logged = measure_batch_costs(accelerator, COMMON_STEPS[name], PerplexityCallback(**options))
    launch_counts, sync_counts = (traced_costs - baseline_costs).T.tolist()
    assert 0 < max(launch_counts) <= 10
    assert sync_counts == [0, 0, 0]
    assert_logged(logged, compute_expected_metrics("train", *DATA[:2]))


IDS = make_padded_ids()
PACKED_BATCH = {"input_ids": IDS, "attention_mask": IDS > 0, "position_ids": torch.arange(10).expand(6, 10) % 5}
STEPS = {
    **{
        name: lambda m, x, y, step=step: step(m.student(x), y) for name, step in (MASKED_LOSSES | MANUAL_LOSSES).items()
    },
    **{name: MIXED_LOSSES[name] for name in ("contrastive", "loss inside the teacher", "computed twice")},
    "fused": lambda m, x, y: FusedLoss()(m.student(x), y),
}
HOST_ONLY_STEPS = ("packed", "Perplexity metric")  # These steps keep tensors on the host themselves.


class FusedLoss(torch.nn.Module):
    ignore_index = 0

    def forward(self, logits, target):
        with torch._C.DisableTorchFunction():
            return compute_ce(logits, target, ignore_index=0)


@pytest.mark.filterwarnings("ignore:.*marks as padding")
@pytest.mark.parametrize("name", [name for name in STEPS if name not in HOST_ONLY_STEPS])
def test_traced_step_matches_cpu_and_adds_no_sync(name, accelerator, monkeypatch):
    monkeypatch.setattr("ppl_metrics.tracing.fused_losses.VERIFICATION_INTERVAL", 2)
    models = ModelCollection()

    def run_step(batch):
        with torch.device(batch["input_ids"].device):
            STEPS[name](models, batch["input_ids"][:, :-1], batch["input_ids"][:, 1:])

    def run_three_steps(batch, on_step_end=lambda: None):
        meter = PerplexityMeter(
            **NLL_OPTIONS | PREDICTION_OPTIONS | {"token_bytes": range(24), "group_by": "position_ids"}
        )
        for _ in range(3):
            with meter.watch(batch):
                run_step(batch)
            on_step_end()
        return compute_meter_metrics(meter), [sequence[:6] for sequence in meter.worst()]

    cpu_results, sync_counts = run_three_steps(PACKED_BATCH), []
    with accelerator() as device:
        models.to(DEVICE)
        batch = {key: value.to(DEVICE) for key, value in PACKED_BATCH.items()}
        run_step(batch)
        baseline_sync_count = device.sync_count
        device_results = run_three_steps(batch, lambda: sync_counts.append(device.sync_count))
    assert device_results == (approx(cpu_results[0]), cpu_results[1])
    assert sync_counts[2] - sync_counts[0] == 2 * baseline_sync_count


def test_deferred_batches_release_tensors_and_resolve_without_sync(accelerator):
    meter, weak_references = PerplexityMeter(worst=2, group_by="row"), []
    with accelerator() as device:
        model = ModelCollection().to(DEVICE).student
        for _ in range(20):
            batch = {"ids": IDS.to(DEVICE), "image": torch.zeros(6, 3, 8, 8, device=DEVICE), "row": range(6)}
            with meter.watch(batch):
                logits = model(batch["ids"][:, :-1])
                compute_ce(logits, batch["ids"][:, 1:], ignore_index=0)
            weak_references += map(weakref.ref, (batch["ids"], batch["image"], logits))
        del batch, logits
        gc.collect()
        assert not any(ref() is not None for ref in weak_references)
        assert len(device.pending_copies) == 19
        device.complete_copies()
        sync_count = device.sync_count
        assert compute_meter_metrics(meter)["tokens"] == 20 * (IDS[:, 1:] != 0).sum()
        assert device.sync_count == sync_count


def test_invalid_deferred_batch_is_excluded_and_reported(accelerator):
    x, y = DATA[0], DATA[1].clone()
    y[5, 0] = 11
    module = Bigram(lambda m, x, y: {"loss": m(x).sum(), "logits": m(x), "target": y})
    with accelerator(), pytest.warns(PerplexityWarning, match=r"batch 1 .*outside the vocabulary"):
        trainer = run_fit(module, (x, y), limit_val_batches=0, strategy=SimulatedDeviceStrategy())
    valid_data = [torch.cat([tensor[:4], tensor[8:]]) for tensor in (x, y)]
    assert_logged(trainer, compute_expected_metrics("train", *valid_data), {"train_unread_batches": 1})

    meter = PerplexityMeter()
    with accelerator():
        for rows in (slice(4), slice(4, 8)):
            meter.update(make_logit_table()[x[rows]].to(DEVICE), y[rows].to(DEVICE))
        with pytest.raises(ValueError, match="outside the vocabulary"):
            meter.compute()
    assert compute_meter_metrics(meter)["ppl"] == approx(compute_expected_metrics("", x[:4], y[:4])["_ppl"])


def test_deferred_batches_keep_loader_names(accelerator):
    loaders, results = {"a": make_loader(*DATA[:2]), "b": make_loader(*make_tokens(12, seed=1))}, []
    for context, strategy in ((contextlib.nullcontext, "auto"), (accelerator, SimulatedDeviceStrategy())):
        callback = PerplexityCallback(worst=24, interval=0.95)
        with context():
            trainer = make_trainer(callback, strategy=strategy)
            trainer.fit(CombinedBatchBigram(sum_sub_batch_losses), CombinedLoader(loaders))
        results.append(
            ({(*sequence[:6], sequence.loader) for sequence in callback.worst("train")}, get_metrics(trainer))
        )
    assert {record[-1] for record in results[1][0]} == {"a", "b"}
    assert results[1] == (results[0][0], approx(results[0][1]))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (make_shifted_step(False, True), "shift=True"),
        (lambda m, x, y: {"loss": m(x).sum(), "logits": m(x), "target": y + 200}, "outside the vocabulary"),
        (lambda m, x, y: compute_mean_loss(m, x, y) + compute_ce(2 * m(x), y), "loss in the step, but found 2"),
    ],
)
def test_value_dependent_rejection_is_raised_before_training(step, message, accelerator):
    trainer = make_trainer(strategy=SimulatedDeviceStrategy())
    with accelerator(), pytest.raises(ValueError, match=message):
        trainer.fit(Bigram(step), make_loader(*DATA[:2]), make_loader(*DATA[:2]))
    assert trainer.global_step == 0


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.bfloat16, torch.bool])
def test_host_transfer_supports_any_dtype_and_view(dtype, accelerator):
    x, y = DATA[:2]
    meter = PerplexityMeter(shift=True)
    with accelerator():
        mask = (y != -100).to(DEVICE, dtype).T.contiguous().T
        for rows in (slice(0), slice(1), slice(1, None)):
            meter.update(make_logit_table()[x].to(DEVICE)[rows], x.to(DEVICE, torch.int32)[rows], mask[rows], groups=7)
        meter.update(mean_nll=torch.ones(3, 3, device=DEVICE)[1, 1:2], tokens=0)
        metrics = compute_meter_metrics(meter)
    assert metrics["ppl"] == approx(
        compute_expected_metrics("", x[:, :-1], x.masked_fill(y == -100, -100)[:, 1:])["_ppl"]
    )


def test_functions_and_metrics_avoid_float64_and_defer_validation(accelerator):
    with accelerator() as device:
        logits, ids = torch.randn(6, 10, 24, device=DEVICE, requires_grad=True), IDS.to(DEVICE)
        expected_ppl = compute_reference_ppl(logits, ids)
        for value in (functional.entropy(logits), functional.cross_entropy(logits, logits.softmax(-1))):
            value.backward()
        assert functional.perplexity(logits, ids).item() == approx(expected_ppl)
        assert functional.perplexity(logits, ids + 1).isnan()
        BitsPerByte(range(24)).update(logits, ids)
        metric = Perplexity()
        metric(logits, ids).backward()
        metric.update(logits, ids + 1)
        with pytest.raises(ValueError, match="outside the vocabulary"):
            metric.compute()
        assert metric.compute().item() == approx(expected_ppl)
        sync_count = device.sync_count
        assert functional.token_nll(logits, ids, shift=True, mask=ids.clamp(max=1)).is_meta
        assert functional.linear_token_nll(logits, torch.randn(24, 24, device=DEVICE), ids).is_meta
        assert device.sync_count == sync_count
