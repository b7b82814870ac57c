"""Step metrics and `train_tokens_seen` in loggers and on the progress bar."""

import csv
import itertools
import math
import re

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, TQDMProgressBar
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from ppl_metrics import PerplexityCallback, PerplexityWarning
from tests.support.events import read_layouts
from tests.support.helpers import approx
from tests.support.models import (
    Bigram,
    CombinedBatchBigram,
    assert_logged,
    compute_expected_metrics,
    compute_loss_from_probabilities,
    compute_mean_loss,
    make_loader,
    make_logit_table,
    make_single_token_loader,
    make_tokens,
    make_trainer,
    read_scalars,
    return_logits,
    run_fit,
    sum_sub_batch_losses,
)

DATA, FULL_BATCHES = make_tokens(10), make_tokens(16)
BOTH_STEP_FORMS = pytest.mark.parametrize("step", [compute_mean_loss, return_logits])


def test_step_metrics_logged_once_per_optimizer_step(tmp_path):
    trainer = make_trainer(logger=TensorBoardLogger(tmp_path), accumulate_grad_batches=2, log_every_n_steps=1)
    trainer.fit(Bigram(compute_loss_from_probabilities), make_single_token_loader(*[1 / 2, 1 / 8] * 2))
    scalars = read_scalars(trainer.log_dir)
    assert scalars["train_ppl_step"] == [(0, approx(4)), (1, approx(4))]
    assert scalars["train_tokens_seen"] == [(0, 2), (1, 4)]


@BOTH_STEP_FORMS
def test_log_window_spans_epochs_and_not_repeated_at_stop(step, tmp_path):
    stop_callback = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", trainer.global_step == 5)
    )
    trainer = run_fit(
        Bigram(step),
        DATA,
        PerplexityCallback(),
        stop_callback,
        logger=TensorBoardLogger(tmp_path),
        max_epochs=3,
        log_every_n_steps=2,
    )
    across_epochs = [torch.cat([tensor[8:], tensor[:4]]) for tensor in DATA]
    first_window, second_window = (
        compute_expected_metrics("", *(tensor[:8] for tensor in DATA)),
        compute_expected_metrics("", *across_epochs),
    )
    scalars = read_scalars(trainer.log_dir)
    assert scalars["train_ppl_step"] == [(1, approx(first_window["_ppl"])), (3, approx(second_window["_ppl"]))]
    assert scalars["train_tokens_seen"][-2:] == [
        (3, first_window["_tokens"] + second_window["_tokens"]),
        (4, first_window["_tokens"] + second_window["_tokens"] + (DATA[1][4:8] != -100).sum().item()),
    ]


@pytest.mark.parametrize("log_every_n_steps", [1, 50])
def test_non_finite_loss_warns_once_with_batch_index(log_every_n_steps):
    with pytest.warns(PerplexityWarning, match="train_ppl_step") as caught:
        make_trainer(log_every_n_steps=log_every_n_steps).fit(
            Bigram(compute_loss_from_probabilities), make_single_token_loader(0.5, 0.5, math.nan, math.nan)
        )
    (message,) = [str(warning.message) for warning in caught if "train_ppl_step" in str(warning.message)]
    assert "nan, for the first time, at step 2 (batch 2, rank 0)" in message


class InfiniteDataset(IterableDataset):
    def __iter__(self):
        return itertools.cycle(zip(*FULL_BATCHES, ["a", "b"] * 8, strict=True))


def test_step_metrics_by_group_and_max_for_iterable_dataset(tmp_path):
    callback = PerplexityCallback(group_by=2, accuracy=True, entropy=True, unit="bits")
    trainer = make_trainer(
        callback, logger=TensorBoardLogger(tmp_path), max_steps=5, max_epochs=-1, log_every_n_steps=2
    )
    trainer.fit(Bigram(), DataLoader(InfiniteDataset(), 4))
    scalars, windows = (
        read_scalars(trainer.log_dir),
        [[tensor[rows] for tensor in FULL_BATCHES] for rows in (slice(8), slice(8, 16))],
    )
    for step, (x, y) in zip((1, 3), windows, strict=True):
        log_probs = make_logit_table()[x].double().log_softmax(-1)
        expected = {
            "train_ppl_step/b": compute_expected_metrics("", x[1::2], y[1::2])["_ppl"],
            "train_ppl_step_max": max(
                compute_expected_metrics("", x[rows], y[rows])["_ppl"] for rows in (slice(4), slice(4, 8))
            ),
            "train_accuracy_step": (log_probs.argmax(-1) == y)[y >= 0].double().mean().item(),
            "train_entropy_step": -(log_probs.exp() * log_probs).sum(-1)[y >= 0].mean().item() / math.log(2),
        }
        assert {key: dict(scalars[key])[step] for key in expected} == approx(expected)
    tokens_seen = (FULL_BATCHES[1] >= 0).sum().item() + (FULL_BATCHES[1][:4] >= 0).sum().item()
    assert scalars["train_tokens_seen"][-1] == (4, tokens_seen)
    assert trainer.callback_metrics["train_tokens_seen"] == tokens_seen
    (layout,) = read_layouts(trainer.log_dir)
    assert re.match(layout.category[0].chart[0].multiline.tag[0], "all_ppl_by_stage")
    assert read_scalars(f"{trainer.log_dir}/train")["all_ppl_by_stage"] == scalars["train_ppl_step"]


def test_step_metrics_per_training_dataloader():
    other_data, trainer = make_tokens(16, seed=1), make_trainer(log_every_n_steps=4)
    trainer.fit(
        CombinedBatchBigram(sum_sub_batch_losses),
        CombinedLoader({"a": make_loader(*FULL_BATCHES), "b": make_loader(*other_data)}),
    )
    assert_logged(
        trainer,
        {
            "train_ppl_step/a": compute_expected_metrics("", *FULL_BATCHES)["_ppl"],
            "train_ppl_step/b": compute_expected_metrics("", *other_data)["_ppl"],
        },
    )


def test_progress_bar_ends_with_last_epoch_metrics():
    bar_metrics = []

    class RecordingProgressBar(TQDMProgressBar):
        def get_metrics(self, trainer, module):
            bar_metrics.append(super().get_metrics(trainer, module))
            return bar_metrics[-1]

    trainer = make_trainer(
        RecordingProgressBar(), PerplexityCallback(), enable_progress_bar=True, max_epochs=2, log_every_n_steps=3
    )
    trainer.fit(Bigram(lr=5.0), make_loader(*FULL_BATCHES), make_loader(*FULL_BATCHES))
    assert_logged(bar_metrics[-1], {key: trainer.callback_metrics[key].item() for key in ("train_ppl", "val_ppl")})
    assert len({metrics.get("train_ppl") for metrics in bar_metrics} - {None}) == 4  # two logging steps, and two epochs


def test_csv_rows_include_tokens_seen_and_step_ce(tmp_path):
    trainer = make_trainer(
        PerplexityCallback(unit="bits"), logger=CSVLogger(tmp_path), val_check_interval=1, log_every_n_steps=4
    )
    trainer.fit(Bigram(), make_loader(*FULL_BATCHES), make_loader(*FULL_BATCHES))
    with open(f"{trainer.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    tokens_seen = (FULL_BATCHES[1] != -100).view(4, -1).sum(1).cumsum(0).tolist()
    assert [float(row["train_tokens_seen"]) for row in rows if row["val_ppl"]] == tokens_seen
    (ce_bits,) = [float(row["train_ce_step"]) for row in rows if row["train_ce_step"]]
    assert ce_bits == approx(compute_expected_metrics("", *FULL_BATCHES)["_ce"] / math.log(2))
