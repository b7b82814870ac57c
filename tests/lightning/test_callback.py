"""`PerplexityCallback` with step outputs, loggers, monitors and Trainer settings."""

import csv
import gc
import itertools
import logging
import math
import sys
import warnings
import weakref

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader, IterableDataset

from ppl_metrics import Perplexity, PerplexityCallback, PerplexityWarning, UnsupportedStepError
from tests.support.helpers import approx, compute_reference_ppl
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    make_loader,
    make_logit_table,
    make_shifted_step,
    make_tokens,
    make_trainer,
    read_scalars,
    return_logits,
    return_mean_nll,
    run_fit,
)

DATA = make_tokens(10)
BOTH_STEP_FORMS = pytest.mark.parametrize("step", [compute_mean_loss, return_logits])


def return_token_nll(module, x, y):
    nll = -module(x).log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[..., 0]
    return {"loss": nll.mean(), "nll": nll, "mask": y != -100}


def make_step_with_target_key(key):
    def step(module, x, y):
        outputs = return_logits(module, x, y)
        return {key: outputs.pop("target"), **outputs, "tokens": x}

    return step


def return_logits_without_target(module, x, y):
    return {"loss": compute_mean_loss(module, x, y), "logits": module(x) * 2}


@pytest.mark.parametrize(
    "step",
    [
        return_logits,
        return_token_nll,
        return_mean_nll,
        make_step_with_target_key("labels"),
        make_step_with_target_key("targets"),
        return_logits_without_target,
    ],
)
def test_outputs_every_form_in_every_stage(step):
    trainer = run_fit(Bigram(step), DATA, max_epochs=2, accumulate_grad_batches=2)
    assert_logged(trainer, compute_expected_metrics("train", *DATA), compute_expected_metrics("val", *DATA))
    other_data = make_tokens(7, seed=1)
    assert trainer.test(Bigram(step), make_loader(*other_data), verbose=False) == [
        approx(compute_expected_metrics("test", *other_data))
    ]
    assert trainer.validate(Bigram(step), make_loader(*other_data), verbose=False) == [
        approx(compute_expected_metrics("val", *other_data))
    ]


def test_options_extract_prefix_unit_and_stages():
    callback = PerplexityCallback(
        stages="val",
        prefix="lm/",
        unit="bits",
        extract=lambda out, batch: {"logits": out["logits"], "labels": batch[1]},
    )
    trainer = run_fit(Bigram(lambda m, x, y: {"loss": m(x).sum(), "logits": m(x)}), DATA, callback)
    expected = compute_expected_metrics("lm/val", *DATA)
    assert {key: value.item() for key, value in trainer.callback_metrics.items()} == approx(
        expected | {"lm/val_ce": expected["lm/val_ce"] / math.log(2)}
    )
    assert set(trainer.progress_bar_metrics) == {"lm/val_ppl"}


def test_extract_unknown_keys_rejected():
    with pytest.raises(UnsupportedStepError, match=r"from `extract`, but got the keys \['logit'\]"):
        run_fit(Bigram(), DATA, PerplexityCallback(extract=lambda out, batch: {"logit": out}))


@pytest.mark.parametrize(
    "option",
    [
        {"stages": ["valid"]},
        {"unit": "bit"},
        {"interval": 95},
        {"extract": "x"},
        {"group_by": 1.5},
        {"token_bytes": [-1]},
    ],
)
def test_options_invalid_values_rejected(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        PerplexityCallback(**option)


@BOTH_STEP_FORMS
def test_train_ppl_constant_loss_with_gradient_accumulation(step):
    module = Bigram(step)
    module.table = torch.nn.Embedding.from_pretrained(torch.zeros(11, 16), freeze=False)
    assert_logged(run_fit(module, DATA, accumulate_grad_batches=4), {"train_ppl": 16})


@BOTH_STEP_FORMS
def test_loggers_receive_every_epoch_but_no_sanity_check(step, tmp_path):
    loggers = [TensorBoardLogger(tmp_path, "tb"), CSVLogger(tmp_path, "csv")]
    module, expected = Bigram(step, lr=1.0), []
    recorder = LambdaCallback(
        on_validation_start=lambda t, m: expected.append(compute_reference_ppl(m(DATA[0]), DATA[1]))
    )
    trainer = run_fit(module, DATA, PerplexityCallback(prog_bar=False), recorder, logger=loggers, max_epochs=3)
    scalars = read_scalars(loggers[0].log_dir)
    assert [value for _, value in scalars["val_ppl"]] == approx(expected[1:])
    assert [step for step, _ in scalars["train_ppl"]] == [2, 5, 8]
    with open(f"{loggers[1].log_dir}/metrics.csv") as csv_file:
        assert [float(row["val_ppl"]) for row in csv.DictReader(csv_file) if row["val_ppl"]] == approx(expected[1:])
    assert not trainer.progress_bar_metrics


class LightningPackageModule(lightning.pytorch.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(make_logit_table())

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.table[batch[0]].transpose(1, 2), batch[1])

    def train_dataloader(self):
        return make_loader(*DATA)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def test_callback_defaults_in_both_lightning_packages():
    for package, module in ((lightning.pytorch, LightningPackageModule()), (pl, Bigram())):
        trainer = package.Trainer(callbacks=PerplexityCallback(), max_epochs=1, accelerator="cpu")
        trainer.fit(module, make_loader(*DATA))
        assert read_scalars(trainer.log_dir)["train_ppl"][0][1] == approx(
            compute_expected_metrics("train", *DATA)["train_ppl"]
        )


def test_callback_from_lightning_cli(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    (tmp_path / "run.yaml").write_text("""
trainer:
  max_epochs: 1
  accelerator: cpu
  callbacks:
    - class_path: ppl_metrics.PerplexityCallback
      init_args: {stages: [train], prefix: a_, interval: 0.9, token_bytes: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]}
""")
    monkeypatch.setattr(sys, "argv", ["cli", "fit", "--config", "run.yaml"])
    assert_logged(LightningCLI(LightningPackageModule).trainer, compute_expected_metrics("a_train", *DATA))


@BOTH_STEP_FORMS
def test_logits_released_after_batch(step):
    logit_refs, module = [], Bigram(step)
    module.table.register_forward_hook(lambda m, args, out: logit_refs.append(weakref.ref(out)))

    def assert_logits_released(*args):
        gc.collect()
        assert not any(ref() is not None for ref in logit_refs)

    run_fit(
        module,
        DATA,
        PerplexityCallback(interval=0.9),
        LambdaCallback(on_train_batch_start=assert_logits_released, on_train_end=assert_logits_released),
    )
    assert len(logit_refs) == 9


def test_loss_source_logged_once_per_stage(caplog):
    for name in ("pytorch_lightning", "lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
        logging.getLogger(name).addHandler(caplog.handler)
    with caplog.at_level(logging.INFO):
        run_fit(Bigram(), DATA, max_epochs=2)
    messages = {id(record): record.message for record in caplog.records if "_ppl` is computed" in record.message}
    assert len(messages) == 2
    for message, (stage, step, target_count) in zip(
        messages.values(),
        [("val", "validation", (DATA[1][:3] >= 0).sum()), ("train", "training", (DATA[1][:4] >= 0).sum())],
        strict=True,
    ):
        code = compute_mean_loss.__code__
        source = f"F.cross_entropy at {code.co_filename}:{code.co_firstlineno + 1}"
        assert (
            message
            == f"`{stage}_ppl` is computed in `{step}_step` from {source}, {target_count} targets over 11 classes."
        )


@pytest.mark.parametrize("key", ["val_ppl", "train_ppl"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}, {"max_steps": 5, "val_check_interval": 1}],
)
def test_monitors_receive_current_values(key, settings):
    monitored_values, epoch_batches = [], []

    class Module(Bigram):
        def training_step(self, batch, batch_idx):
            epoch_batches[batch_idx:] = [(self(batch[0]).detach(), batch[1])]
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            frequency = settings.get("check_val_every_n_epoch", 1)
            return [optimizer], [{"scheduler": plateau, "monitor": key, "frequency": frequency}]

    class CheckingEarlyStopping(EarlyStopping):
        def _evaluate_stopping_criteria(self, current):
            logits, target = (
                map(torch.cat, zip(*epoch_batches, strict=True)) if key == "train_ppl" else (module(DATA[0]), DATA[1])
            )
            assert current.item() == approx(compute_reference_ppl(logits, target))
            monitored_values.append(current.item())
            return False, None

    module, checkpoint = Module(lr=1.0), ModelCheckpoint(monitor=key)
    trainer = run_fit(
        module, DATA, checkpoint, CheckingEarlyStopping(key), PerplexityCallback(), max_epochs=4, **settings
    )
    assert len(monitored_values) > 1
    assert checkpoint.best_model_score.item() == approx(min(monitored_values))
    stopped_in_second_epoch = "max_steps" in settings
    last_full_epoch_value = monitored_values[0] if stopped_in_second_epoch else trainer.callback_metrics[key].item()
    assert trainer.lr_scheduler_configs[0].scheduler.best == last_full_epoch_value


class InfiniteDataset(IterableDataset):
    def __iter__(self):
        return itertools.cycle(zip(*DATA, strict=True))


def test_train_ppl_with_infinite_dataset():
    trainer = make_trainer(max_steps=4, max_epochs=-1, val_check_interval=3)
    trainer.fit(Bigram(), DataLoader(InfiniteDataset(), batch_size=5), make_loader(*DATA))
    assert_logged(
        trainer,
        compute_expected_metrics("train", *(tensor.repeat(2, 1) for tensor in DATA)),
        compute_expected_metrics("val", *DATA),
    )


def test_train_ppl_not_logged_for_empty_epoch(tmp_path):
    trainer = make_trainer(max_epochs=3, logger=TensorBoardLogger(tmp_path))
    trainer.fit(Bigram(), (batch for batch in make_loader(*DATA)))
    assert read_scalars(trainer.log_dir)["train_ppl"] == [
        (2, approx(compute_expected_metrics("train", *DATA)["train_ppl"]))
    ]


def test_callback_reused_across_runs():
    callback, other_data = PerplexityCallback(), make_tokens(5, seed=3)
    for _ in range(2):
        trainer = make_trainer(callback, log_every_n_steps=1)
        for _ in range(2):
            assert trainer.validate(Bigram(), make_loader(*other_data), verbose=False) == [
                approx(compute_expected_metrics("val", *other_data))
            ]
        trainer.fit(Bigram(), make_loader(*DATA), make_loader(*DATA))
        assert_logged(
            trainer, compute_expected_metrics("val", *DATA), {"train_tokens_seen": (DATA[1] != -100).sum().item()}
        )
        logged = trainer.validate(Bigram(), {"a": make_loader(*other_data), "b": make_loader(*DATA)}, verbose=False)[0]
        assert_logged(logged, compute_expected_metrics("val", *other_data, "/a"))
        trainer.predict(Bigram(), DataLoader(DATA[0]))
        trainer.fit_loop.max_epochs = 2
        trainer.fit(Bigram(), make_loader(*DATA), make_loader(*DATA))
        assert_logged(
            trainer, compute_expected_metrics("train", *DATA), {"train_tokens_seen": 2 * (DATA[1] != -100).sum().item()}
        )


@pytest.mark.parametrize(
    ("settings", "sample_count"),
    [
        ({"fast_dev_run": True}, 4),
        ({"overfit_batches": 2}, 8),
        ({"barebones": True}, 10),
        ({"limit_train_batches": 2}, 8),
    ],
)
def test_train_ppl_with_debugging_settings(settings, sample_count):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*self.log")
        trainer = run_fit(Bigram(), DATA, **settings)
    assert_logged(trainer, compute_expected_metrics("train", *(tensor[:sample_count] for tensor in DATA)))


@BOTH_STEP_FORMS
def test_step_with_dataloader_iter(step):
    class Module(Bigram):
        def training_step(self, dataloader_iter):
            return self.step(self, *next(dataloader_iter)[0])

        validation_step = training_step

    trainer = run_fit(Module(step), DATA, PerplexityCallback(interval=0.9), log_every_n_steps=1)
    assert_logged(trainer, compute_expected_metrics("train", *DATA), compute_expected_metrics("val", *DATA))


def test_train_ppl_excludes_tuner_trials():
    class Module(Bigram):
        batch_size, validation_step = 2, pl.LightningModule.validation_step

        def train_dataloader(self):
            return make_loader(*DATA, batch_size=self.batch_size)

    module, trainer = Module(), make_trainer(log_every_n_steps=1)
    Tuner(trainer).scale_batch_size(module, max_trials=2)
    Tuner(trainer).lr_find(module, num_training=5, update_attr=False)
    trainer.fit(module)
    assert_logged(
        trainer, compute_expected_metrics("train", *DATA), {"train_tokens_seen": (DATA[1] != -100).sum().item()}
    )


@BOTH_STEP_FORMS
def test_callbacks_with_different_prefixes(step):
    trainer = run_fit(
        Bigram(step), DATA, PerplexityCallback(interval=0.9), PerplexityCallback(prefix="b_", stages=["val"])
    )
    assert_logged(
        trainer,
        compute_expected_metrics("train", *DATA),
        compute_expected_metrics("val", *DATA),
        compute_expected_metrics("b_val", *DATA),
    )


def test_val_ppl_nan_without_scored_tokens():
    x, y = DATA[0], DATA[1].clone()
    mask_all_targets = LambdaCallback(
        on_validation_end=lambda trainer, module: trainer.sanity_checking or y.fill_(-100)
    )
    trainer = make_trainer(PerplexityCallback(by_position=True), mask_all_targets, max_epochs=2)
    with pytest.warns(PerplexityWarning, match="no token was scored"):
        trainer.fit(Bigram(), make_loader(*DATA), make_loader(x, y))
    assert_logged(trainer, {"val_ppl": math.nan, "val_tokens": 0})
    assert "val_ce_position/1-1" not in trainer.callback_metrics


def test_metric_self_log_alongside_callback():
    class Module(Bigram):
        def __init__(self):
            super().__init__()
            self.metric = Perplexity()

        def training_step(self, batch, batch_idx):
            self.metric(self(batch[0]), batch[1])
            self.log("user_ppl", self.metric, on_step=True, on_epoch=True)
            return super().training_step(batch, batch_idx)

    trainer = run_fit(Module(), DATA, max_epochs=2, precision="bf16-true")
    assert_logged(
        trainer,
        compute_expected_metrics("train", *DATA),
        {"user_ppl_epoch": compute_expected_metrics("train", *DATA)["train_ppl"]},
    )


def extract_outputs(outputs, batch):
    return outputs


@pytest.mark.parametrize(("fused", "extract"), [(False, extract_outputs), (True, None)])
@pytest.mark.parametrize("is_shifted", [False, True])
def test_shift_missing_or_doubled_rejected(is_shifted, fused, extract):
    module, settings = Bigram(make_shifted_step(is_shifted, fused)), {"accumulate_grad_batches": 3}
    with pytest.raises(UnsupportedStepError, match=f"Pass `shift={not is_shifted}`"):
        run_fit(module, DATA, PerplexityCallback(shift=is_shifted, extract=extract), **settings)
    trainer = run_fit(module, DATA, PerplexityCallback(shift=not is_shifted, extract=extract), **settings)
    assert_logged(trainer, compute_expected_metrics("train", DATA[0][:, :-1], DATA[0][:, 1:]))


def test_shift_missing_warns_after_zero_logits():
    module = Bigram(make_shifted_step(False, fused=True), lr=1.0)
    torch.nn.init.zeros_(module.table.weight)
    with pytest.warns(PerplexityWarning, match="batch 1 .*Pass `shift=True`"):
        run_fit(module, DATA, PerplexityCallback(extract=extract_outputs, stages=["train"]))


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("is_shifted", [False, True])
def test_loss_call_overrides_outputs_without_mask(is_shifted, shift):
    trainer = run_fit(Bigram(make_shifted_step(is_shifted, False)), DATA, PerplexityCallback(shift=shift))
    assert_logged(
        trainer, *(compute_expected_metrics(stage, DATA[0][:, :-1], DATA[0][:, 1:]) for stage in ("train", "val"))
    )


def test_returned_targets_checked_against_unsupported_loss_call():
    def step(module, x, y):
        nll = F.cross_entropy(module(x).mT, y, ignore_index=0, reduction="none")
        return {"loss": nll.square().mean(), "logits": module(x), "target": y}

    x, y = DATA[0], DATA[0].clamp(min=1)
    y[-1, -1] = 0
    with pytest.raises(UnsupportedStepError, match="not a weighted sum"):
        make_trainer().validate(Bigram(step), make_loader(x, y))
    with pytest.raises(UnsupportedStepError, match="tokens that its loss ignores"):
        make_trainer(PerplexityCallback(extract=extract_outputs)).validate(Bigram(step), make_loader(x, y))
    trainer = make_trainer(PerplexityCallback(extract=extract_outputs, ignore_index=0))
    logged = trainer.validate(Bigram(step), make_loader(x, y), verbose=False)
    assert logged == [approx(compute_expected_metrics("val", x, y.masked_fill(y == 0, -100)))]


def return_masked_token_nll(module, x, y):
    outputs = return_token_nll(module, x, y)
    return {**outputs, "loss": outputs["nll"][outputs["mask"]].mean()}


@pytest.mark.parametrize("step", [return_mean_nll, return_masked_token_nll])
def test_tracing_stops_after_padded_batch_for_nll_outputs(step):
    mode_counts = []

    def record_mode_count(module, x, y):
        mode_counts.append(len(torch.overrides._get_current_function_mode_stack()))
        return step(module, x, y)

    assert_logged(
        run_fit(Bigram(record_mode_count), DATA, limit_val_batches=0), compute_expected_metrics("train", *DATA)
    )
    assert mode_counts == [1, 0, 0]


class MultiTaskBigram(Bigram):
    """Computes a 3-class tagging loss for batches with `is_tagging` set, and the language-model loss otherwise."""

    def training_step(self, batch, batch_idx, dataloader_idx=0):
        x, y, is_tagging = batch
        return F.cross_entropy(self(x)[..., :3].mT, x % 3) if is_tagging.any() else compute_mean_loss(self, x, y)

    validation_step = training_step


@pytest.mark.parametrize("names", [("text", "tags"), ("tags", "text")])
def test_dataloaders_with_different_num_classes_not_pooled(names):
    loaders = {name: make_loader(*DATA, torch.full((10,), name == "tags")) for name in names}
    with pytest.warns(PerplexityWarning, match="over 3 and over 11 classes"):
        logged = make_trainer(PerplexityCallback(by_position=True)).validate(MultiTaskBigram(), loaders, verbose=False)[
            0
        ]
    assert_logged(logged, compute_expected_metrics("val", *DATA, "/text"))
    assert {key.partition("/")[2] for key in logged} == {"text", "tags"}


@pytest.mark.parametrize("tagging_rows", [slice(4), slice(8, 10)])
def test_batches_with_different_num_classes_not_pooled(tagging_rows):
    is_tagging = torch.zeros(10, dtype=torch.bool)
    is_tagging[tagging_rows] = True
    with pytest.warns(PerplexityWarning, match="classes"):
        trainer = run_fit(MultiTaskBigram(), (*DATA, is_tagging), limit_val_batches=0, log_every_n_steps=3)
    if is_tagging[0]:
        assert not [key for key in trainer.callback_metrics if "ppl" in key]
    else:
        assert_logged(
            trainer, compute_expected_metrics("train", *(tensor[:8] for tensor in DATA)), {"train_unread_batches": 1}
        )


def test_outputs_mask_applied_and_sequence_nll_ignored():
    def step(module, x, y):
        return {**return_logits(module, x, x), "mask": x > 5}

    x = DATA[0]
    assert_logged(run_fit(Bigram(step), DATA), compute_expected_metrics("train", x, x.masked_fill(x <= 5, -100)))
    sequence_nll_module = Bigram(
        lambda m, x, y: {"loss": (nll := F.cross_entropy(m(x).mT, y, reduction="none").sum(1)).sum(), "nll": nll}
    )
    assert_logged(run_fit(sequence_nll_module, DATA), compute_expected_metrics("train", *DATA))
    with pytest.raises(UnsupportedStepError, match="found one entry per sample"):
        run_fit(sequence_nll_module, DATA, PerplexityCallback(watch=False))


def test_metric_keys_never_collide():
    with pytest.raises(ValueError, match="same keys"):
        run_fit(Bigram(), DATA, PerplexityCallback(), PerplexityCallback(stages=["val"]))
    other_data = make_tokens(4, seed=1)
    logged = make_trainer().validate(
        Bigram(), {"a/b": make_loader(*DATA), "a": {"b": make_loader(*other_data)}}, verbose=False
    )[0]
    assert_logged(
        logged,
        compute_expected_metrics("val", *DATA, "/a/b (0)"),
        compute_expected_metrics("val", *other_data, "/a/b (1)"),
    )
    x, groups = DATA[0][:8], torch.arange(8) % 2
    loaders = [make_loader(x[rows], x[rows], groups[rows]) for rows in (slice(4), slice(4, 8))]
    with pytest.raises(UnsupportedStepError, match="both named '0'"):
        make_trainer(PerplexityCallback(group_by=2)).validate(Bigram(), loaders)


@pytest.mark.parametrize(
    "get_extra_outputs",
    [
        lambda m, x, y: {"logits": m(x).mT, "targets": y},
        lambda m, x, y: {"logits": m(x)[:, 0, :3], "labels": x[:, 0] % 3},
        lambda m, x, y: {"nll": m(x).sum()},
    ],
)
def test_loss_call_used_despite_unrelated_outputs(get_extra_outputs):
    assert_logged(
        run_fit(Bigram(lambda m, x, y: {"loss": compute_mean_loss(m, x, y), **get_extra_outputs(m, x, y)}), DATA),
        compute_expected_metrics("train", *DATA),
    )


def test_shift_missing_rejected_without_tracing():
    class Module(Bigram):
        def validation_step(self, batch, batch_idx):
            ids = batch["input_ids"]
            logits = make_logit_table()[ids]
            loss = 0.5 + torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:])
            return {"loss": loss, "logits": logits, "target": ids, "mask": torch.ones_like(ids)}

    ids = make_tokens(4)[0]
    batches = torch.utils.data.DataLoader([{"input_ids": row} for row in ids], 2)
    with pytest.raises(UnsupportedStepError, match="equal its input ids"):
        make_trainer(PerplexityCallback(watch=False)).validate(Module(), batches, verbose=False)
    trainer = make_trainer(PerplexityCallback(watch=False, shift=True))
    trainer.validate(Module(), batches, verbose=False)
    assert_logged(trainer, compute_expected_metrics("val", ids[:, :-1], ids[:, 1:]))
