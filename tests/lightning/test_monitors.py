"""Errors before the first optimizer step: a monitored key that will not be logged, and an invalid `sequences_dir`."""

import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

from ppl_metrics import PerplexityCallback, PerplexityWarning, UnsupportedStepError
from tests.support.models import (
    Bigram,
    compute_mean_loss,
    compute_non_token_loss,
    make_loader,
    make_logit_table,
    make_tokens,
    make_trainer,
    return_mean_nll,
    run_fit,
)

DATA = make_tokens(10)
KEY = "val_ppl"  # global, so that it is no literal in the code of a module


class UnsupportedValidation(Bigram):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", torch.log(compute_non_token_loss(self, *batch)))


class PlateauScheduler(UnsupportedValidation):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "val_ppl"}]


def assert_raises_before_training(module, callbacks, message, error_type=ValueError, **options):
    trainer = make_trainer(*callbacks, **options)
    with pytest.raises(error_type, match=message):
        trainer.fit(module, make_loader(*DATA), make_loader(*DATA))
    assert trainer.global_step == 0
    assert torch.equal(module.table.weight, make_logit_table())


@pytest.mark.parametrize("monitor_class", [ModelCheckpoint, EarlyStopping, None])
def test_monitor_of_unsupported_stage_raises(monitor_class):
    module = UnsupportedValidation(lr=1.0) if monitor_class else PlateauScheduler(lr=1.0)
    callbacks = [PerplexityCallback(), *([monitor_class(monitor="val_ppl")] if monitor_class else [])]
    assert_raises_before_training(module, callbacks, "monitors `val_ppl`.*is unsupported", UnsupportedStepError)


def test_monitor_of_rejected_option_raises():
    trainer = make_trainer(PerplexityCallback(group_by=2), EarlyStopping("val_ppl/0"))
    with pytest.raises(UnsupportedStepError, match=r"monitors `val_ppl/0`.*`group_by`"):
        trainer.fit(Bigram(), make_loader(*DATA, torch.zeros(10).long()), make_loader(*DATA))
    assert trainer.global_step == 0


@pytest.mark.parametrize("sanity_steps", [0, 2])
@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        ("val_ppl", {"stages": ["train"]}, "Add 'val'"),
        ("val_ppl", {"key_format": "{stage}/{name}"}, "logs `val/ppl`"),
        ("val/ce", {"prefix": "lm_"}, "logs `lm_val_ce`"),
        ("val_bpb", {}, "Pass `token_bytes`"),
        ("train_entropy_step", {}, "Pass `entropy`"),
        ("train_ppl/wiki", {}, "requires `group_by`"),
        ("test_ppl", {}, "runs no test"),
    ],
)
def test_monitor_outside_configuration_raises(key, options, message, sanity_steps):
    callbacks = [PerplexityCallback(**options), ModelCheckpoint(monitor=key)]
    assert_raises_before_training(UnsupportedValidation(lr=1.0), callbacks, message, num_sanity_val_steps=sanity_steps)


def test_monitor_without_validation_raises():
    callbacks = [PerplexityCallback(), ModelCheckpoint(monitor="val_ppl")]
    assert_raises_before_training(Bigram(), callbacks, "Validation is disabled", limit_val_batches=0)


def test_monitor_of_unknown_dataloader_raises():
    loaders = {"wiki": make_loader(*DATA), "code": make_loader(*DATA)}
    make_trainer(PerplexityCallback(), EarlyStopping("val_ppl/wiki")).fit(Bigram(), make_loader(*DATA), loaders)
    with pytest.raises(ValueError, match=r"named \['wiki', 'code'\]"):
        make_trainer(PerplexityCallback(), EarlyStopping("val_ppl/web")).fit(Bigram(), make_loader(*DATA), loaders)


def log_key(module):
    module.log(KEY, 1.0)


class LogsInStep(Bigram):
    def validation_step(self, batch, batch_idx):
        log_key(self)


class LogsAfterSanityCheck(Bigram):
    def validation_step(self, batch, batch_idx):
        if not self.trainer.sanity_checking:
            self.log_dict({KEY: 1.0})


class LogsInLastBatch(Bigram):
    def validation_step(self, batch, batch_idx, stage="val"):
        if batch_idx == 3:
            self.log(f"{stage}_ppl", 1.0)


class LogsAtEpochEnd(UnsupportedValidation):
    def on_train_epoch_end(self):
        log_key(self)


@pytest.mark.parametrize("sanity_steps", [0, 2])
@pytest.mark.parametrize("module_class", [LogsInStep, LogsAfterSanityCheck, LogsInLastBatch, LogsAtEpochEnd, None])
def test_monitor_of_key_that_user_logs_is_accepted(module_class, sanity_steps):
    checkpoint = ModelCheckpoint(monitor=KEY)
    callbacks = [] if module_class else [LambdaCallback(on_validation_epoch_end=lambda _, module: log_key(module))]
    module = (module_class or UnsupportedValidation)()
    run_fit(
        module, DATA, PerplexityCallback(stages=["train"]), checkpoint, *callbacks, num_sanity_val_steps=sanity_steps
    )
    assert checkpoint.best_model_score == 1


def test_monitor_of_step_that_skips_sanity_check_is_accepted():
    module = Bigram(lambda module, x, y: None if module.trainer.sanity_checking else compute_mean_loss(module, x, y))
    assert "val_ppl" in run_fit(module, DATA, PerplexityCallback(), EarlyStopping("val_ppl")).callback_metrics


def test_optional_monitor_and_key_of_other_callback_are_accepted():
    callbacks = [PerplexityCallback(stages=["train"]), PerplexityCallback(stages=["val"])]
    monitors = [EarlyStopping("val_ppl"), EarlyStopping("val_bpb", strict=False)]
    assert run_fit(Bigram(return_mean_nll), DATA, *callbacks, *monitors).global_step == 3


@pytest.mark.parametrize("name", ["file", "file/child", "broken_link", "x" * 300])
def test_invalid_sequences_dir_raises_at_setup(name, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "broken_link").symlink_to(tmp_path / "missing")
    trainer = make_trainer(PerplexityCallback(sequences_dir=tmp_path / name))
    with pytest.raises(ValueError, match="`sequences_dir` must be a writable directory"):
        trainer.validate(Bigram(lambda *_: pytest.fail("A batch ran.")), make_loader(*DATA))


def test_invalid_sequences_dir_warns_at_setup_of_fit(tmp_path):
    (tmp_path / "file").touch()
    trainer = make_trainer(PerplexityCallback(sequences_dir=tmp_path / "file"), limit_val_batches=0)
    with pytest.warns(PerplexityWarning, match="`sequences_dir` must be a writable directory"):
        trainer.fit(Bigram(), make_loader(*DATA))
    assert "train_ppl" in trainer.callback_metrics


def test_remote_sequences_dir_raises():
    with pytest.raises(ValueError, match="must be a local directory"):
        PerplexityCallback(sequences_dir="memory://sequences")
