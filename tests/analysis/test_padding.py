"""Padding that the loss scores: without a mask, and with masks that one batch alone does not identify."""

import argparse
import copy
import inspect
import warnings

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from ppl_metrics import Perplexity, PerplexityCallback, PerplexityMeter, UnsupportedStepError
from ppl_metrics.aggregation import padding_exclusion
from ppl_metrics.analysis.provenance import ProvenanceResolver
from tests.support.helpers import approx, compute_reference_ppl
from tests.support.models import make_trainer, read_scalars
from tests.support.tracing import (
    PAD,
    VOCAB_SIZE,
    CausalModel,
    assert_metrics_match,
    compute_ce,
    compute_meter_metrics,
    make_padded_ids,
)
from tests.tracing.test_manual_and_fused_losses import OpaqueLoss

RIGHT_PADDED = make_padded_ids(rows=20, length=12)
LEFT_PADDED = RIGHT_PADDED.flip(1)
UNPADDED = torch.randint(1, VOCAB_SIZE, (40, 12), generator=torch.Generator().manual_seed(0))
MODEL = CausalModel()
BYTE_MODEL = nn.Embedding(256, 256)


def pad_right(ids, pad_counts):
    return ids * (torch.arange(ids.shape[1]) < ids.shape[1] - torch.tensor(pad_counts)[:, None])


def score_slices(ids, model=MODEL):
    return compute_ce(model(ids[:, :-1]), ids[:, 1:])


def score_labels(batch, model=MODEL):
    return compute_ce(model(batch["input_ids"][:, :-1]), batch["labels"][:, 1:])


def score_padded_labels(ids):
    return compute_ce(MODEL(ids), F.pad(ids, (0, 1), value=-100)[:, 1:])


def score_time_steps(ids):
    return sum(F.cross_entropy(MODEL(ids[:, t]), ids[:, t + 1]) for t in range(ids.shape[1] - 1))


def run_batches(meter, batches, step=score_slices, sync_interval=0):
    """Return the metrics of `meter` after `batches`, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for index, batch in enumerate(batches):
            with meter.watch(batch):
                step(batch)
            if sync_interval and index % sync_interval == 0:
                meter.compute()
        return compute_meter_metrics(meter), [str(warning.message) for warning in caught]


def assert_excludes_padding(metrics, ids, labels=None):
    target = (ids if labels is None else labels)[:, 1:]
    assert_metrics_match(metrics, MODEL(ids[:, :-1]), target, (target > PAD) & (ids[:, :-1] != PAD))


def assert_counts_all(metrics, ids, model=MODEL):
    assert_metrics_match(metrics, model(ids[:, :-1]), ids[:, 1:], ids[:, 1:] >= 0)


STEP_FORMS = {
    "slices": (lambda ids: ids, score_slices),
    "labels padded with -100": (lambda ids: ids, score_padded_labels),
    "time steps": (lambda ids: ids, score_time_steps),
    "transposed": (lambda ids: ids, lambda ids: compute_ce(MODEL(ids.T[:-1]), ids.T[1:])),
    "pairs": (lambda ids: (ids[:, :-1].clone(), ids[:, 1:].clone()), lambda pair: compute_ce(MODEL(pair[0]), pair[1])),
}


@pytest.mark.parametrize("ids", [RIGHT_PADDED, LEFT_PADDED], ids=["right", "left"])
@pytest.mark.parametrize("form", STEP_FORMS)
@pytest.mark.parametrize(("batch_size", "sync_interval"), [(1, 1), (4, 0), (20, 0)])
def test_unmasked_padding_is_excluded_with_one_warning(ids, form, batch_size, sync_interval):
    collate, step = STEP_FORMS[form]
    metrics, messages = run_batches(PerplexityMeter(), map(collate, ids.split(batch_size)), step, sync_interval)
    assert_excludes_padding(metrics, ids)
    assert ["token id 0" in message for message in messages] == [True]


def test_unmasked_padding_is_removed_from_every_option(tmp_path):
    options = {"interval": 0.9, "by_position": True, "accuracy": True, "worst": 3, "keep_sequences": True}
    options |= {"group_by": lambda ids: ids[:, 0] % 2, "metrics": {"seq_ppl": Perplexity(average="sequence")}}
    meters = PerplexityMeter(**options), PerplexityMeter(**options, ignore_index=PAD)
    actual, expected = (run_batches(meter, RIGHT_PADDED.split(2), sync_interval=2)[0] for meter in meters)
    assert actual == approx(expected)
    assert meters[0].worst() == meters[1].worst()
    for name, meter in zip("ab", meters, strict=True):
        meter.save_sequences(tmp_path / name)
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()


def test_ignore_index_none_counts_unmasked_padding():
    metrics, messages = run_batches(PerplexityMeter(ignore_index=None), RIGHT_PADDED.split(4))
    assert_counts_all(metrics, RIGHT_PADDED)
    assert not messages


@pytest.mark.parametrize("sync_interval", [0, 3])
def test_unmasked_padding_is_detected_after_unpadded_batches(sync_interval):
    ids = torch.cat([UNPADDED, pad_right(UNPADDED[:9], [1, 1, 1, 1, 2, 2, 2, 3, 3])])
    assert_excludes_padding(run_batches(PerplexityMeter(), ids.split(1), sync_interval=sync_interval)[0], ids)


def test_unmasked_padding_is_detected_after_labelled_batches():
    labels = torch.cat([RIGHT_PADDED.masked_fill(RIGHT_PADDED == PAD, -100), RIGHT_PADDED])
    batches = [{"input_ids": rows.clamp(min=0), "labels": rows} for rows in labels.split(1)]
    assert_excludes_padding(run_batches(PerplexityMeter(), batches, score_labels)[0], labels.clamp(min=0))


def test_unmasked_padding_is_detected_in_few_rows():
    assert_excludes_padding(run_batches(PerplexityMeter(), RIGHT_PADDED[:8].split(4))[0], RIGHT_PADDED[:8])


def test_detected_padding_applies_after_reset():
    meter = PerplexityMeter()
    run_batches(meter, [RIGHT_PADDED])
    meter.reset()
    metrics, messages = run_batches(meter, [RIGHT_PADDED[-1:]])
    assert_excludes_padding(metrics, RIGHT_PADDED[-1:])
    assert not messages


def test_excluded_tokens_are_restored_if_id_occurs_inside_row():
    ids = torch.cat([RIGHT_PADDED, UNPADDED[:4].index_fill(1, torch.tensor([5]), PAD)])
    metrics, messages = run_batches(PerplexityMeter(), ids.split(4), sync_interval=1)
    assert_counts_all(metrics, ids)
    assert "is counted" in messages[-1]
    assert not run_batches(PerplexityMeter(), ids.split(4))[1]


def test_id_inside_row_is_counted_after_many_padded_rows():
    padded, last_rows = make_padded_ids(rows=400, length=12), UNPADDED[:4].index_fill(1, torch.tensor([5]), PAD)
    metrics, _ = run_batches(PerplexityMeter(), [padded, last_rows])
    assert metrics["tokens"] == (padded[:, 1:] != PAD).sum() + last_rows[:, 1:].numel()


def test_padding_beyond_journal_is_rejected(monkeypatch):
    monkeypatch.setattr(padding_exclusion, "MAX_JOURNAL_LENGTH", 4)
    with pytest.raises(UnsupportedStepError, match="ignore_index=0"):
        run_batches(PerplexityMeter(), [RIGHT_PADDED[-1:], *UNPADDED.split(8), RIGHT_PADDED])


@pytest.mark.parametrize("saved_row_count", [2, 18])
def test_checkpoint_is_exact_or_rejected(saved_row_count):
    meter, resumed = PerplexityMeter(), PerplexityMeter()
    run_batches(meter, [RIGHT_PADDED[:2]])
    for ids in RIGHT_PADDED[2:saved_row_count].split(1) if saved_row_count > 2 else []:
        with meter.watch(ids):
            score_slices(ids)
    resumed.load_state_dict(meter.state_dict())
    if saved_row_count > 2:
        assert_excludes_padding(run_batches(resumed, [RIGHT_PADDED[saved_row_count:]])[0], RIGHT_PADDED)
    else:
        with pytest.raises(UnsupportedStepError, match="ignore_index=0"):
            run_batches(resumed, [RIGHT_PADDED[saved_row_count:]])


def test_merge_state_combines_padding_evidence():
    meters = [PerplexityMeter() for _ in range(10)]
    for meter, ids in zip(meters, RIGHT_PADDED.split(2), strict=True):
        with meter.watch(ids):
            score_slices(ids)
    for meter in meters[1:]:
        meters[0].merge_state(meter)
    assert_excludes_padding(run_batches(copy.deepcopy(meters[0]), [])[0], RIGHT_PADDED)
    assert_counts_all(run_batches(meters[1], [])[0], RIGHT_PADDED[2:4])


@pytest.mark.parametrize(("length", "batch_size"), [(9, 1), (17, 4), (64, 16)])
def test_source_code_bytes_are_all_counted(length, batch_size):
    source = torch.tensor(list(inspect.getsource(argparse).encode()))
    for offset in range(0, 80_000, 20_000):
        ids = source[offset : offset + 32 * length].view(32, length)
        metrics, messages = run_batches(
            PerplexityMeter(), ids.split(batch_size), lambda ids: score_slices(ids, BYTE_MODEL), sync_interval=2
        )
        assert_counts_all(metrics, ids, BYTE_MODEL)
        assert not messages


@pytest.mark.parametrize("batch_size", [1, 8])
def test_tab_indented_lines_are_all_counted(batch_size):
    lines = inspect.getsource(argparse.HelpFormatter).replace("    ", "\t").splitlines(keepends=True)
    rows = [torch.tensor(list(line.encode())) for line in lines if len(line) > 3][:64]
    labels = [pad_sequence(rows[index : index + batch_size], True, -100) for index in range(0, 64, batch_size)]
    batches = [{"input_ids": ids.clamp(min=0), "labels": ids} for ids in labels]
    metrics, messages = run_batches(PerplexityMeter(), batches, lambda batch: score_labels(batch, BYTE_MODEL))
    assert (metrics["tokens"], messages) == (sum(len(row) - 1 for row in rows), [])


def test_sorted_answers_are_all_counted():
    digits = torch.randint(3, (64, 6), generator=torch.Generator().manual_seed(0))
    ids = torch.cat([digits, digits.sort().values], 1)
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < 6, -100)}
    metrics, messages = run_batches(PerplexityMeter(), [batch], score_labels)
    assert (metrics["tokens"], messages) == (digits.numel(), [])


def test_eos_that_is_rarely_doubled_is_counted():
    ids = pad_right(UNPADDED, [1] * 38 + [2, 3])
    metrics, messages = run_batches(PerplexityMeter(), ids.split(8))
    assert_counts_all(metrics, ids)
    assert not messages


def test_padding_check_needs_no_replay(monkeypatch):
    meter, labels = PerplexityMeter(), RIGHT_PADDED.masked_fill(RIGHT_PADDED == PAD, -100)
    monkeypatch.setattr(ProvenanceResolver, "resolve_provenances", None)
    run_batches(meter, UNPADDED.split(8))
    run_batches(meter, UNPADDED.split(8), score_padded_labels)
    run_batches(meter, [{"input_ids": RIGHT_PADDED, "labels": labels}], score_labels)


SHORT_PADDING = pad_right(UNPADDED[:16], [1, 0, 1, 3, 2, 1, 0, 3] * 2)


@pytest.mark.parametrize("ids", [RIGHT_PADDED, SHORT_PADDING, SHORT_PADDING.flip(1)], ids=["long", "short", "left"])
@pytest.mark.parametrize("batch_size", [1, 2, 16])
@pytest.mark.parametrize("mask_key", ["attention_mask", "key_padding_mask", None])
def test_scored_padding_is_excluded_beside_ignored_labels(ids, batch_size, mask_key):
    labels = ids.clone()
    labels[:, 2:5] = labels[:, 2:5].masked_fill(ids[:, -1:] == PAD, -100)
    batches = [
        {"input_ids": x, "labels": y} for x, y in zip(*(t.split(batch_size) for t in (ids, labels)), strict=True)
    ]
    for batch in batches if mask_key else []:
        batch[mask_key] = (batch["input_ids"] == PAD) ^ (mask_key == "attention_mask")
    metrics, messages = run_batches(PerplexityMeter(), batches, score_labels)
    assert_excludes_padding(metrics, ids, labels)
    assert len(messages) == 1


def test_fused_mean_is_unused_if_padding_is_unmasked():
    weight, loss = torch.randn(VOCAB_SIZE, VOCAB_SIZE), OpaqueLoss(ignore_index=-100)
    ids = torch.cat([UNPADDED[:4], RIGHT_PADDED, RIGHT_PADDED])
    metrics, _ = run_batches(
        PerplexityMeter(), ids.split(2), lambda x: loss(weight, MODEL(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten())
    )
    assert_metrics_match(metrics, MODEL(ids[:, :-1]) @ weight.T, ids[:, 1:])


class UnmaskedModule(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = copy.deepcopy(MODEL)

    def training_step(self, batch, batch_idx):
        return score_slices(batch, self.model)

    def validation_step(self, batch, batch_idx):
        return score_slices(batch, self.model)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


@pytest.mark.filterwarnings("ignore:.*token id 0")
def test_fit_excludes_padding_of_steps_logged_before_detection(tmp_path):
    logger, loader = pl.loggers.TensorBoardLogger(tmp_path), DataLoader(RIGHT_PADDED, 2)
    trainer = make_trainer(PerplexityCallback(), logger=logger, max_epochs=2, log_every_n_steps=1)
    trainer.fit(UnmaskedModule(), loader, loader)
    scalars, target = read_scalars(trainer.log_dir), RIGHT_PADDED[:, 1:].masked_fill(RIGHT_PADDED[:, 1:] == PAD, -100)
    logits = MODEL(RIGHT_PADDED[:, :-1])
    for key in ("train_ppl", "val_ppl"):
        assert [value for _, value in scalars[key]] == approx([compute_reference_ppl(logits, target)] * 2)
    assert dict(scalars["train_ppl_step"])[9] == approx(compute_reference_ppl(logits[-2:], target[-2:]))
    assert trainer.callback_metrics["train_tokens_seen"] == 2 * (target >= 0).sum()
