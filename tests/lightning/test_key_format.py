"""The `key_format` and `metrics` arguments of the callback."""

import math
import sys

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import MLFlowLogger, TensorBoardLogger
from tensorboard.plugins.hparams.metadata import EXPERIMENT_TAG, parse_experiment_plugin_data

from ppl_metrics import PerplexityCallback
from tests.support.events import load_plugin_events, read_tables
from tests.support.helpers import approx, capture_warnings
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_expected_nll,
    compute_loss_from_probabilities,
    make_loader,
    make_single_token_loader,
    make_tokens,
    make_trainer,
    read_scalars,
    run_fit,
)

DATA = make_tokens(10)
EXPECTED_PPL = compute_expected_metrics("val", *DATA)["val_ppl"]


@pytest.mark.parametrize("key_format", ["{stage}/{name}", "lm/{name}/{stage}"])
def test_key_format_applies_to_every_output(key_format, tmp_path):
    val_key, train_key = (key_format.format(stage=stage, name="ppl") for stage in ("val", "train"))
    callback = PerplexityCallback(key_format=key_format, group_by=lambda batch: "wiki", worst=1)
    checkpoint = ModelCheckpoint(tmp_path, monitor=f"{val_key}/wiki")
    trainer = run_fit(Bigram(), DATA, callback, checkpoint, logger=TensorBoardLogger(tmp_path), log_every_n_steps=3)
    step_key = key_format.format(stage="train", name="ppl_step")
    scalars = read_scalars(trainer.log_dir)
    for key in (val_key, train_key, step_key, f"{val_key}/wiki", f"{step_key}/wiki"):
        assert scalars[key] == [(2, approx(EXPECTED_PPL))]
    assert not [key for key in [*scalars, *trainer.callback_metrics] if key.startswith(("val_", "train_"))]
    assert checkpoint.best_model_score.item() == approx(EXPECTED_PPL)
    assert trainer.progress_bar_metrics.keys() == {val_key, train_key, step_key}
    assert read_tables(trainer.log_dir, key_format.format(stage="val", name="worst"))
    experiment = load_plugin_events(trainer.log_dir).PluginTagToContent("hparams")[EXPERIMENT_TAG]
    assert val_key in [info.name.tag for info in parse_experiment_plugin_data(experiment).metric_infos]


def test_key_format_in_mlflow_file_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(save_dir=str(tmp_path))
    callback = PerplexityCallback(key_format="{stage}/{name}", group_by=lambda batch: "wiki")
    make_trainer(callback, logger=logger).validate(Bigram(), make_loader(*DATA), verbose=False)
    assert_logged(
        logger.experiment.get_run(logger.run_id).data.metrics, dict.fromkeys(["val/ppl", "val/ppl.wiki"], EXPECTED_PPL)
    )


def test_key_format_in_messages():
    trainer = make_trainer(PerplexityCallback(key_format="{name}/{stage}"))
    _, messages = capture_warnings(
        trainer.fit, Bigram(compute_loss_from_probabilities), make_single_token_loader(0.5, math.nan)
    )
    assert "`ppl_step/train` is nan" in messages[0]


def test_key_format_distinguishes_two_callbacks():
    trainer = run_fit(Bigram(), DATA, PerplexityCallback(), PerplexityCallback(key_format="{stage}/{name}"))
    assert_logged(trainer, {"val_ppl": EXPECTED_PPL, "val/ppl": EXPECTED_PPL})
    with pytest.raises(ValueError, match="same keys"):
        run_fit(Bigram(), DATA, PerplexityCallback(prefix="a_"), PerplexityCallback(key_format="a_{stage}_{name}"))


@pytest.mark.parametrize(
    "key_format",
    [None, "{name}", "{stage}", "{stage}/{name}/{x}", "/{stage}/{name}", "{stage!r}{name}", "{stage}:{name}"],
)
def test_invalid_key_format_raises(key_format):
    with pytest.raises(ValueError, match="`key_format` must be"):
        PerplexityCallback(key_format=key_format)


class CliBigram(Bigram):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return make_loader(*DATA)

    val_dataloader = train_dataloader


@pytest.mark.parametrize(
    "template",
    ["{{seq_ppl: {}}}", "{{class_path: torchmetrics.MetricCollection, init_args: {{metrics: {{seq_ppl: {}}}}}}}"],
)
def test_metrics_from_lightning_cli(template, tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text(f"""
trainer:
  max_epochs: 1
  accelerator: cpu
  callbacks:
    - class_path: ppl_metrics.PerplexityCallback
      init_args:
        key_format: "{{stage}}/{{name}}"
        metrics: {template.format("{class_path: ppl_metrics.Perplexity, init_args: {average: sequence}}")}
    - class_path: pytorch_lightning.callbacks.EarlyStopping
      init_args: {{monitor: val/seq_ppl}}
""")
    monkeypatch.setattr(sys, "argv", ["cli", "fit", "--config", str(tmp_path / "run.yaml")])
    expected = (torch.from_numpy(compute_expected_nll(*DATA)).sum(1) / (DATA[1] != -100).sum(1)).mean().exp().item()
    assert_logged(
        LightningCLI(CliBigram).trainer, {"train/seq_ppl": expected, "val/seq_ppl": expected, "val/ppl": EXPECTED_PPL}
    )
