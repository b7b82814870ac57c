"""The callback's `metrics` option in a single process."""

import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import TensorBoardLogger
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MetricCollection

from ppl_metrics import Entropy, Perplexity, PerplexityCallback
from tests.support.helpers import approx, capture_warnings
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_mean_loss,
    make_loader,
    make_tokens,
    make_trainer,
    read_scalars,
    return_logits,
    run_fit,
)
from tests.support.user_metrics import FailingMetric, compute_bigram_values, make_metrics

pytestmark = pytest.mark.filterwarnings("error::ppl_metrics.PerplexityWarning", "ignore:.*resuming from a checkpoint")
DATA = make_tokens(14)


@pytest.mark.parametrize("step", [compute_mean_loss, return_logits])
def test_metrics_logged_every_epoch_and_monitored(step, tmp_path):
    metrics = make_metrics()
    checkpoint = ModelCheckpoint("checkpoints", monitor="val_seq_ppl")
    callbacks = PerplexityCallback(metrics=metrics), checkpoint, EarlyStopping("train_nll_median", patience=9)
    trainer = run_fit(Bigram(step), DATA, *callbacks, max_epochs=2, logger=TensorBoardLogger(tmp_path))
    scalars = read_scalars(trainer.log_dir)
    expected = compute_bigram_values(*DATA, "train_") | compute_bigram_values(*DATA, "val_")
    for key, value in expected.items():
        assert [logged for _, logged in scalars[key]] == approx([value] * 2), key
    assert checkpoint.best_model_score.item() == approx(expected["val_seq_ppl"])
    assert not any(metric.update_called for metric in metrics.values())


def test_collection_replaces_default_and_pools_dataloaders():
    callback = PerplexityCallback(metrics=MetricCollection({"ppl": Perplexity(average="sequence")}))
    loaders = [make_loader(*(tensor[rows] for tensor in DATA)) for rows in (slice(5), slice(5, None))]
    trainer = make_trainer(callback)
    trainer.test(Bigram(), loaders, verbose=False)
    expected = {"test_ppl": compute_bigram_values(*DATA)["seq_ppl"]}
    assert_logged(trainer, expected)
    assert_logged(trainer.progress_bar_metrics, expected)


def test_unsupported_metric_rejected_at_construction():
    with pytest.raises(ValueError, match="no logits"):
        PerplexityCallback(metrics={"spread": Entropy()})


def test_failing_metric_loses_only_its_key():
    assert (DATA[1][:4] == 10).any()
    callback = PerplexityCallback(metrics=make_metrics() | {"failing": FailingMetric()}, stages=["train", "val"])
    trainer, messages = capture_warnings(run_fit, Bigram(), DATA, callback, max_epochs=2)
    assert 1 <= len(messages) <= 2
    assert all("'failing' is omitted" in message for message in messages)
    assert not [key for key in trainer.callback_metrics if "failing" in key or "unread" in key]
    assert_logged(trainer, compute_bigram_values(*DATA, "train_"), compute_bigram_values(*DATA, "val_"))


def test_metrics_continue_across_resume():
    def save_checkpoint(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 1:
            trainer.save_checkpoint("resume.ckpt")

    def run_epoch(*callbacks, ckpt_path=None):
        trainer = make_trainer(PerplexityCallback(metrics=make_metrics()), *callbacks)
        loader = make_loader(*DATA, loader_class=StatefulDataLoader)
        trainer.fit(Bigram(), loader, make_loader(*DATA), ckpt_path=ckpt_path)
        assert_logged(trainer, compute_bigram_values(*DATA, "train_"))

    run_epoch(LambdaCallback(on_train_batch_end=save_checkpoint))
    (state,) = torch.load("resume.ckpt", weights_only=True)["callbacks"].values()
    assert state["version"] == 4
    run_epoch(ckpt_path="resume.ckpt")


class CliBigram(Bigram):
    def __init__(self):
        super().__init__()

    def val_dataloader(self):
        return make_loader(*DATA)


def test_metrics_from_cli_config(monkeypatch):
    Path("run.yaml").write_text("""
trainer:
  accelerator: cpu
  enable_progress_bar: false
  callbacks:
    - class_path: ppl_metrics.PerplexityCallback
      init_args:
        metrics:
          seq_ppl: {class_path: ppl_metrics.Perplexity, init_args: {average: sequence}}
          max_nll: {class_path: tests.support.user_metrics.MaxNll}
""")
    monkeypatch.setattr(sys, "argv", ["cli", "validate", "--config", "run.yaml"])
    expected = compute_bigram_values(*DATA, "val_")
    assert_logged(LightningCLI(CliBigram).trainer, {key: expected[key] for key in ("val_seq_ppl", "val_max_nll")})
