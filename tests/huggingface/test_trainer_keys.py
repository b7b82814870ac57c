"""The log keys of `PerplexityTrainer`: collisions, pooled evaluation and `metric_for_best_model`."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
import transformers as hf
from torchmetrics import MaxMetric

from ppl_metrics import Perplexity, PerplexityWarning, UnsupportedStepError
from ppl_metrics.huggingface import PerplexityTrainer
from tests.support.helpers import approx, capture_warnings
from tests.support.hf_models import (
    compute_expected_logs,
    get_training_logs,
    make_hf_trainer,
    make_llama,
    make_samples,
    pad_features,
)
from tests.support.models import assert_logged

pytestmark = pytest.mark.filterwarnings("error:PerplexityTrainer", "ignore:.*pin_memory")
ROWS = make_samples(7)
DATASETS = {"wiki": ROWS[:2], "code": ROWS[2:]}
BEST_MODEL_OPTIONS = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}


def add_exponential(logs):
    if "eval_loss" in logs:
        logs["eval_ppl"] = math.exp(logs["eval_loss"])
    return logs


class LogOverride(hf.Trainer):
    def log(self, logs, *args, **kwargs):
        super().log(add_exponential(logs), *args, **kwargs)


class CopyingLogOverride(hf.Trainer):
    def log(self, logs, *args, **kwargs):
        super().log(add_exponential(dict(logs)), *args, **kwargs)


class EvaluateOverride(hf.Trainer):
    def evaluate(self, *args, **kwargs):
        return add_exponential(super().evaluate(*args, **kwargs))


@pytest.mark.parametrize("is_mixin_first", [True, False])
@pytest.mark.parametrize("override", [LogOverride, CopyingLogOverride, EvaluateOverride])
def test_overwritten_key_gets_suffix(override, is_mixin_first):
    bases = (PerplexityTrainer, override) if is_mixin_first else (override, PerplexityTrainer)
    trainer = make_hf_trainer(ROWS, trainer_class=type("CombinedTrainer", bases, {}))
    scalars = {}

    class LoggerCallback(hf.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            scalars.update(logs)

    trainer.callback_handler.callbacks.insert(0, LoggerCallback())
    metrics, messages = capture_warnings(trainer.evaluate)
    assert ["`eval_ppl_exact`" in message for message in messages] == [True]

    expected = compute_expected_logs(ROWS)["ppl"]
    for logs in (metrics, trainer.state.log_history[-1], scalars):
        assert logs.get("eval_ppl_exact", logs["eval_ppl"]) == approx(expected)
    overwritten_logs = metrics if override is EvaluateOverride else scalars
    assert overwritten_logs["eval_ppl"] == approx(math.exp(metrics["eval_loss"])) != expected


def test_key_overwritten_by_callback_gets_suffix_before_early_stopping():
    class ExponentiatingCallback(hf.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            add_exponential(logs)

    callbacks = [ExponentiatingCallback, hf.EarlyStoppingCallback(1)]
    options = {"metric_for_best_model": "ppl_exact", "num_train_epochs": 3, **BEST_MODEL_OPTIONS}
    trainer = make_hf_trainer(ROWS, trainer_options={"callbacks": callbacks}, **options)
    with pytest.warns(PerplexityWarning, match="`eval_ppl_exact`"):
        trainer.train()
    assert (trainer.state.epoch, trainer.state.best_metric) == (2, approx(compute_expected_logs(ROWS)["ppl"]))


def test_rounded_logs_get_no_suffix():
    class RoundingTrainer(PerplexityTrainer):
        def log(self, logs, *args, **kwargs):
            super().log({key: round(value, 4) for key, value in logs.items()}, *args, **kwargs)

    trainer = make_hf_trainer(ROWS, trainer_class=RoundingTrainer)
    trainer.evaluate()
    assert not [key for key in trainer.state.log_history[-1] if key.endswith("_exact")]


class MaxNll(MaxMetric):
    def update(self, nll, mask):
        super().update(nll[mask])


def test_dataset_dict_gives_pooled_metrics():
    metrics = {"seq_ppl": Perplexity(average="sequence"), "max_nll": MaxNll()}
    trainer = make_hf_trainer(ROWS, {"group_by": "source", "worst": 1, "metrics": metrics})
    logs = trainer.evaluate(DATASETS, metric_key_prefix="test")
    assert_logged(logs, compute_expected_logs(ROWS, "test_"), compute_expected_logs(ROWS[::3], "test_", "/wiki"))
    assert_logged(logs, compute_expected_logs(ROWS[:2], "test_wiki_"))
    assert_logged(trainer.state.log_history[-1], compute_expected_logs(ROWS, "test_"))

    row_losses = [compute_expected_logs([row])["ce"] for row in ROWS]
    assert logs["test_seq_ppl"] == approx(trainer.evaluate(ROWS)["eval_seq_ppl"]) != logs["test_ppl"]
    assert logs["test_max_nll"] == max(logs["test_wiki_max_nll"], logs["test_code_max_nll"])
    (worst,) = trainer.worst("test")
    assert worst.nll == approx(max(row_losses))
    assert worst.loader == ("wiki" if max(row_losses) in row_losses[:2] else "code")


@pytest.mark.parametrize("name", ["seq_ppl", "code_ppl"])
def test_best_model_selected_with_dataset_dict(name):
    trainer = make_hf_trainer(
        ROWS,
        {"metrics": {"seq_ppl": Perplexity(average="sequence")}},
        trainer_options={"eval_dataset": DATASETS},
        metric_for_best_model=name,
        learning_rate=0.01,
        num_train_epochs=2,
        **BEST_MODEL_OPTIONS,
    )
    trainer.train()
    first, second = [row[f"eval_{name}"] for row in trainer.state.log_history if f"eval_{name}" in row]
    assert trainer.state.best_metric == second < first
    assert all("seq_ppl" in logs for logs in get_training_logs(trainer))


def test_sequence_file_has_step_of_loaded_checkpoint():
    options = {"metric_for_best_model": "ppl", "num_train_epochs": 2, **BEST_MODEL_OPTIONS}
    trainer = make_hf_trainer(ROWS, {"sequences_dir": "files", "worst": 1}, **options)
    for _ in range(2):  # the second run must not keep the step that the first one loaded
        trainer.train()
    trainer.evaluate(metric_key_prefix="final")
    assert (trainer.state.best_global_step, trainer.state.global_step) == (2, 4)
    assert json.loads(Path("files/final-step=2.jsonl").read_text().partition("\n")[0])["step"] == 2
    assert trainer.worst("final")[0].step == 2
    assert Path("files/eval-step=4-v1.jsonl").exists()


def make_partly_supported_class(unsupported_modes):
    class PartlySupportedTrainer(PerplexityTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if ("train" if model.training else "eval") not in unsupported_modes:
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            outputs = model(inputs["input_ids"])
            loss = outputs.logits.square().mean()
            return (loss, outputs) if return_outputs else loss

    return PartlySupportedTrainer


@pytest.mark.parametrize(
    ("name", "perplexity", "unsupported_modes", "message"),
    [
        ("ppl", {}, ["train", "eval"], "made no loss call"),
        ("code_ppl", {}, ["eval"], "made no loss call"),
        ("max_nll", {"metrics": {"max_nll": MaxNll()}}, ["eval"], "made no loss call"),
        ("ppl/wiki", {"group_by": "domain"}, None, "`group_by='domain'` is not in the batch"),
        ("bpb", {}, None, "requires the option `token_bytes`"),
    ],
)
def test_uncomputable_best_model_metric_raises_at_step_0(name, perplexity, unsupported_modes, message):
    trainer = make_hf_trainer(
        ROWS,
        perplexity,
        trainer_class=make_partly_supported_class(unsupported_modes) if unsupported_modes else PerplexityTrainer,
        trainer_options={"eval_dataset": DATASETS},
        metric_for_best_model=name,
        **BEST_MODEL_OPTIONS,
    )
    with pytest.raises(UnsupportedStepError, match=f"`metric_for_best_model`.*{message}"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize(("name", "unsupported_modes"), [("ppl", ["train"]), ("loss", ["train", "eval"])])
def test_computable_best_model_metric_only_warns(name, unsupported_modes):
    trainer_class = make_partly_supported_class(unsupported_modes)
    trainer = make_hf_trainer(ROWS, trainer_class=trainer_class, metric_for_best_model=name, **BEST_MODEL_OPTIONS)
    with pytest.warns(PerplexityWarning, match="unsupported"):
        trainer.train()
    assert math.isfinite(trainer.state.best_metric)


def test_best_model_metric_of_user_needs_no_option():
    trainer_options = {"compute_metrics": lambda _: {"bpb": 7.0}}
    rows = make_samples(4, length=6)
    trainer = make_hf_trainer(rows, trainer_options=trainer_options, metric_for_best_model="bpb", **BEST_MODEL_OPTIONS)
    trainer.train()
    assert trainer.state.best_metric == 7


def test_best_model_validation_has_no_side_effects():
    def collate_randomly(features):
        batch = pad_features(features)
        batch["labels"][0, random.randrange(2, 5)] = -100
        return batch

    def run_training(base_class, name):
        class RecordingTrainer(base_class):
            def compute_loss(self, model, inputs, *args, **kwargs):
                is_last_batch = self.accelerator.gradient_state.end_of_dataloader
                self.records["draws"].append((model.training, is_last_batch, torch.rand(()).item()))
                return super().compute_loss(model, inputs, *args, **kwargs)

        options = {"learning_rate": 0.01, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        trainer = make_hf_trainer(
            ROWS,
            model=make_llama(attention_dropout=0.3),
            trainer_class=RecordingTrainer,
            collate=collate_randomly,
            metric_for_best_model=name,
            eval_strategy="epoch",
            **options,
        )
        trainer.records = {"draws": []}
        trainer.train()
        return trainer.model.state_dict(), trainer.records

    expected = run_training(hf.Trainer, "loss")
    torch.testing.assert_close(run_training(PerplexityTrainer, "ppl"), expected, rtol=0, atol=0)
