"""`PerplexityTrainer` in a single process."""

import copy
import logging
import math
import os

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from ppl_metrics import PerplexityWarning, UnsupportedStepError, compare
from ppl_metrics.huggingface import PerplexityTrainer
from tests.support.events import get_suppressed_exception_types
from tests.support.helpers import approx, compute_reference_ce, train_byte_level_tokenizer
from tests.support.hf_models import (
    MODEL_SIZES,
    SOURCES,
    Stream,
    compute_expected_logs,
    get_training_logs,
    make_arguments,
    make_hf_trainer,
    make_llama,
    make_samples,
    pad_features,
)
from tests.support.models import assert_logged, read_scalars

pytestmark = pytest.mark.filterwarnings("error:PerplexityTrainer", "ignore:.*pin_memory")
ROWS = make_samples(11)


def compute_custom_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


def make_lora_model():
    return peft.get_peft_model(make_llama(), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))


class CustomLossTrainer(PerplexityTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = compute_custom_loss(outputs, labels, 7)
        return (loss, outputs) if return_outputs else loss


SETUPS = {
    "default": dict,
    "batch size 1": lambda: {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1},
    "label smoothing": lambda: {"label_smoothing_factor": 0.1},
    "accumulation": lambda: {"gradient_accumulation_steps": 2},
    "checkpointing": lambda: {"gradient_checkpointing": True},
    "LoRA": lambda: {"model": make_lora_model()},
    "packing": lambda: {"collate": hf.DataCollatorWithFlattening()},
    "compute_loss_func": lambda: {"trainer_options": {"compute_loss_func": compute_custom_loss}},
    "compute_loss override": lambda: {"trainer_class": CustomLossTrainer},
    "workers": lambda: {"dataloader_num_workers": 1},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_metrics_exact_overall_and_by_group(setup):
    trainer = make_hf_trainer(ROWS, {"group_by": "source"}, eval_strategy="epoch", **SETUPS[setup]())
    trainer.train()
    (train_logs,), eval_logs = get_training_logs(trainer), trainer.evaluate()
    assert_logged(train_logs, compute_expected_logs(ROWS))
    assert_logged(trainer.state.log_history[1], compute_expected_logs(ROWS, "eval_"))
    for index, source in enumerate(SOURCES):
        assert_logged(eval_logs, compute_expected_logs(ROWS[index::3], "eval_", f"/{source}"))
        assert train_logs[f"ppl/{source}"] == approx(compute_expected_logs(ROWS[index::3])["ppl"])


@pytest.mark.parametrize("setup", ["default", "label smoothing", "accumulation", "checkpointing"])
def test_training_bitwise_identical(setup):
    def run_training(trainer_class, perplexity):
        options = {"learning_rate": 0.01, "eval_strategy": "steps", "logging_strategy": "steps", "logging_steps": 1}
        trainer = make_hf_trainer(
            ROWS,
            perplexity,
            model=make_llama(attention_dropout=0.3),
            trainer_class=trainer_class,
            **options,
            **SETUPS[setup](),
        )
        trainer.train()
        return trainer.model.state_dict(), torch.get_rng_state(), [row["loss"] for row in get_training_logs(trainer)]

    options = {"group_by": "source", "accuracy": True, "worst": 2}
    torch.testing.assert_close(run_training(PerplexityTrainer, options), run_training(hf.Trainer, None), rtol=0, atol=0)


def test_log_windows_written_to_tensorboard():
    options = {"logging_strategy": "steps", "logging_steps": 2, "max_steps": 4, "eval_strategy": "steps"}
    rows = make_samples(16)
    trainer = make_hf_trainer(Stream(rows), report_to=["tensorboard"], **options)
    trainer.train()
    (run_directory,) = os.scandir("out/runs")
    scalars = read_scalars(run_directory.path)
    assert scalars["train/ppl"] == [
        (2, approx(compute_expected_logs(rows[:8])["ppl"])),
        (4, approx(compute_expected_logs(rows[8:])["ppl"])),
    ]
    assert scalars["train/tokens_seen"][-1] == (4, compute_expected_logs(rows)["tokens_seen"])
    assert scalars["eval/ppl"][-1] == (4, approx(compute_expected_logs(rows)["ppl"]))


def test_evaluate_dataset_dict_and_predict():
    eval_datasets = {"wiki": make_samples(5), "code": make_samples(6)}
    trainer = make_hf_trainer(
        ROWS, {"sequences_dir": "files", "worst": 2, "sample_id": "id"}, trainer_options={"eval_dataset": eval_datasets}
    )
    assert_logged(
        trainer.evaluate(), *(compute_expected_logs(rows, f"eval_{name}_") for name, rows in eval_datasets.items())
    )
    assert_logged(
        trainer.predict(make_samples(5, length=6)).metrics, compute_expected_logs(make_samples(5, length=6), "test_")
    )
    worst = trainer.worst("eval_code")[0]
    assert (approx(worst.nll), worst.sample_id) == max(
        (compute_expected_logs([row])["ce"], row["id"]) for row in eval_datasets["code"]
    )
    trainer.evaluate()
    assert compare("files/eval_code-step=0.jsonl", "files/eval_code-step=0-v1.jsonl").sequences == 6


def test_predict_without_labels_logs_no_metrics():
    rows = [{"input_ids": row["input_ids"]} for row in make_samples(5, length=6)]
    output = make_hf_trainer(ROWS, collate=hf.default_data_collator).predict(rows)
    assert output.predictions.shape == (5, 6, 50)
    assert "test_ppl" not in output.metrics


@pytest.mark.parametrize("remove_unused_columns", [True, False])
@pytest.mark.parametrize("make_dataset", [list, datasets.Dataset.from_list, Stream])
@pytest.mark.parametrize("column", ["source", "id"])
def test_group_column_not_passed_to_model(column, make_dataset, remove_unused_columns):
    rows = [{key: row[key] for key in ("input_ids", "labels", column)} for row in make_samples(5, length=6)]
    trainer = make_hf_trainer(
        make_dataset(rows),
        {"group_by": column},
        collate=hf.default_data_collator,
        remove_unused_columns=remove_unused_columns,
        max_steps=2,
    )
    forward_kwarg_names = set()
    trainer.model.register_forward_pre_hook(
        lambda _, args, kwargs: forward_kwarg_names.update(kwargs), with_kwargs=True
    )
    trainer.train()
    assert_logged(trainer.evaluate(), compute_expected_logs(rows[2:3], "eval_", f"/{rows[2][column]}"))
    assert forward_kwarg_names == {"input_ids", "labels", "num_items_in_batch"}


def test_sorting_collator_must_return_group_column():
    def collate_sorted(features):
        features.sort(key=lambda feature: -len(feature["input_ids"]))
        return pad_features(features) | (
            {"source": [feature["source"] for feature in features]} if "source" in features[0] else {}
        )

    with pytest.raises(UnsupportedStepError, match="not in the batch"):
        make_hf_trainer(ROWS, {"group_by": "source"}, collate=collate_sorted).evaluate()
    trainer = make_hf_trainer(ROWS, {"group_by": "source"}, collate=collate_sorted, remove_unused_columns=False)
    assert_logged(trainer.evaluate(), compute_expected_logs(ROWS[::3], "eval_", "/wiki"))


@pytest.mark.parametrize("collate", [hf.default_data_collator, lambda features: hf.default_data_collator(features)])
def test_custom_loss_receives_group_column(collate):
    class ColumnReadingTrainer(PerplexityTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            assert inputs.pop("id").shape == inputs["labels"].shape[:1]
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    rows = make_samples(5, length=6)
    trainer = make_hf_trainer(
        rows, {"group_by": "id"}, trainer_class=ColumnReadingTrainer, collate=collate, remove_unused_columns=False
    )
    trainer.train()
    assert_logged(trainer.evaluate(), compute_expected_logs(rows[2:3], "eval_", "/2"))


def test_user_fetched_batch_has_no_extra_column():
    batches = []

    class BatchFetchingCallback(hf.TrainerCallback):
        def on_evaluate(self, args, state, control, eval_dataloader, **kwargs):
            batches.append(next(iter(eval_dataloader)))

    trainer = make_hf_trainer(
        ROWS, {"group_by": "source"}, eval_strategy="epoch", trainer_options={"callbacks": [BatchFetchingCallback]}
    )
    trainer.train()
    batches += [next(iter(trainer.get_train_dataloader())), next(iter(trainer.get_eval_dataloader()))]
    assert [set(batch) for batch in batches] == 3 * [{"input_ids", "attention_mask", "labels"}]


@pytest.mark.parametrize("is_sorted", [False, True])
def test_truncating_collator_keeps_groups_unless_sorted(is_sorted):
    def truncate_row(row):
        return row | {"input_ids": row["input_ids"][:4], "labels": row["labels"][:4]}

    def collate(features):
        if is_sorted:
            features = sorted(features, key=lambda feature: -len(feature["input_ids"]))
        return pad_features([truncate_row(feature) for feature in features])

    trainer = make_hf_trainer(ROWS, {"group_by": "source"}, collate=collate)
    if is_sorted:
        with pytest.raises(UnsupportedStepError, match="not in the batch"):
            trainer.evaluate()
    else:
        assert_logged(
            trainer.evaluate(), compute_expected_logs([truncate_row(row) for row in ROWS[::3]], "eval_", "/wiki")
        )


def test_long_group_names_stay_distinct():
    rows = [row | {"source": "x" * 2000 + str(index % 2)} for index, row in enumerate(ROWS)]
    metrics = make_hf_trainer(rows, {"group_by": "source"}).evaluate()
    assert sorted(metrics[key] for key in metrics if "ppl/" in key) == approx(
        sorted(compute_expected_logs(rows[i::2])["ppl"] for i in (0, 1))
    )


@pytest.mark.parametrize("name", ["ppl", "eval_ppl", "ce", "eval_ppl/wiki"])
def test_best_model_has_lowest_perplexity(name):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = make_hf_trainer(
        ROWS, {"group_by": "source"}, metric_for_best_model=name, learning_rate=0.01, num_train_epochs=3, **options
    )
    trainer.train()
    key = name if name.startswith("eval_") else f"eval_{name}"
    values = [row[key] for row in trainer.state.log_history if key in row]
    assert trainer.evaluate()[key] == approx(min(values))
    assert min(values) < max(values)


@pytest.mark.parametrize(("name", "is_greater_better"), [("wiki_ppl", False), ("wiki_neg_ppl", True)])
def test_greater_is_better_set_only_for_package_metrics(name, is_greater_better):
    trainer_options = {
        "compute_metrics": lambda _: {"neg_ppl": -7.0},
        "eval_dataset": {"wiki": make_samples(5, length=6)},
    }
    trainer = make_hf_trainer(ROWS, trainer_options=trainer_options, metric_for_best_model=name)
    assert f"eval_{name}" in trainer.evaluate()
    assert trainer.args.greater_is_better is is_greater_better


def test_hyperparameter_search_objective_unchanged():
    pytest.importorskip("optuna")

    def find_best_objective(trainer_class):
        trainer = trainer_class(
            model_init=lambda: make_llama(),
            args=make_arguments(),
            data_collator=pad_features,
            train_dataset=ROWS,
            eval_dataset=ROWS,
        )
        return trainer.hyperparameter_search(lambda trial: {}, n_trials=1, backend="optuna").objective

    assert find_best_objective(PerplexityTrainer) == find_best_objective(hf.Trainer)


def test_user_metrics_keep_keys_and_direction():
    trainer_options = {"compute_metrics": lambda _: {"accuracy": 7.0}}
    trainer = make_hf_trainer(
        make_samples(5, length=6), {"accuracy": True}, trainer_options=trainer_options, metric_for_best_model="accuracy"
    )
    with pytest.warns(PerplexityWarning, match="`eval_accuracy_exact`"):
        metrics = trainer.evaluate()
    assert (metrics["eval_accuracy"], trainer.args.greater_is_better) == (7, True)
    assert 0 <= metrics["eval_accuracy_exact"] < 1


@pytest.mark.parametrize("initial_trainer_class", [PerplexityTrainer, hf.Trainer])
def test_tokens_seen_restored_on_resume(initial_trainer_class):
    options = {
        "num_train_epochs": 2,
        "save_strategy": "steps",
        "save_steps": 1,
        "logging_strategy": "steps",
        "logging_steps": 3,
    }
    make_hf_trainer(ROWS, trainer_class=initial_trainer_class, **options).train()
    for step in (1, 3, 4):
        trainer = make_hf_trainer(ROWS, **options | {"output_dir": "resumed"})
        trainer.train(resume_from_checkpoint=f"out/checkpoint-{step}")
        epochs = get_training_logs(trainer)[-1]["tokens_seen"] / compute_expected_logs(ROWS)["tokens_seen"]
        if initial_trainer_class is PerplexityTrainer:
            assert epochs == 2
        elif step == 3:
            assert epochs == 1


def test_tokens_seen_restored_from_jit_checkpoint():
    class PreemptionCallback(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                trainer._save_checkpoint(trainer.model, trial=None)  # as `enable_jit_checkpoint` does

    trainer = make_hf_trainer(ROWS, trainer_options={"callbacks": [PreemptionCallback]})
    trainer.train()
    resumed = make_hf_trainer(ROWS)
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    assert get_training_logs(resumed)[-1]["tokens_seen"] == compute_expected_logs(ROWS)["tokens_seen"]


class UnsupportedLossTrainer(PerplexityTrainer):
    first_unsupported_step = 0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if self.state.global_step < self.first_unsupported_step:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        outputs = model(inputs["input_ids"])
        loss = outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


def test_unsupported_step_rejected_at_start_and_in_evaluate():
    with pytest.raises(UnsupportedStepError, match=r"`training_step` is unsupported.*made no loss call"):
        make_hf_trainer(ROWS, trainer_class=UnsupportedLossTrainer).train()
    with pytest.raises(UnsupportedStepError, match=r"`prediction_step` is unsupported.*made no loss call"):
        make_hf_trainer(ROWS, trainer_class=UnsupportedLossTrainer).evaluate()
    with pytest.raises(UnsupportedStepError, match="`group_by='domain'` is not in the batch"):
        make_hf_trainer(ROWS, {"group_by": "domain"}).train()
    with pytest.raises(ValueError, match="intervall"):
        make_hf_trainer(ROWS, {"intervall": 0.95})


def test_errors_after_first_step_only_warn(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, logger="ppl_metrics")
    options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "ppl"}
    trainer = make_hf_trainer(
        Stream(ROWS), {"sequences_dir": "file"}, trainer_class=UnsupportedLossTrainer, max_steps=3, **options
    )
    (tmp_path / "file").touch()
    trainer.first_unsupported_step = 2
    with pytest.warns(PerplexityWarning) as caught:
        trainer.train()
    messages = [str(warning.message) for warning in caught if warning.category is PerplexityWarning]
    assert_logged(get_training_logs(trainer)[-1], compute_expected_logs(ROWS[:8]))
    assert math.isnan([row for row in trainer.state.log_history if "eval_ppl" in row][-1]["eval_ppl"])
    assert sorted("No file was written" in message for message in messages) == [False, False, True]
    assert get_suppressed_exception_types(caplog) == {UnsupportedStepError, FileExistsError}


@pytest.mark.parametrize(
    "options", [{}, {"predict_with_generate": True}, {"predict_with_generate": True, "label_smoothing_factor": 0.1}]
)
def test_mixin_with_seq2seq_trainer(options):
    class CombinedTrainer(PerplexityTrainer, hf.Seq2SeqTrainer):
        pass

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes))

    def collate(features):
        batch = pad_features(features)
        return batch | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(batch["labels"])}

    arguments = make_arguments(hf.Seq2SeqTrainingArguments, generation_max_length=12, generation_num_beams=2, **options)
    trainer = CombinedTrainer(model, arguments, collate, ROWS, ROWS, compute_metrics=lambda _: {})
    trainer.train()
    full_batch = collate(ROWS)
    expected_ce = compute_reference_ce(model(**full_batch).logits, full_batch["labels"])
    assert [get_training_logs(trainer)[0]["ce"], trainer.evaluate()["eval_ce"]] == approx([expected_ce, expected_ce])


@pytest.mark.parametrize(
    ("make_model", "options"),
    [
        (make_llama, {}),
        (make_llama, {"packing": True}),
        (make_llama, {"label_smoothing_factor": 0.1}),
        (make_lora_model, {"gradient_accumulation_steps": 2}),
        (make_lora_model, {"packing": True}),
    ],
)
def test_mixin_with_trl_sft_trainer(options, make_model):
    trl = pytest.importorskip("trl")

    class CombinedTrainer(PerplexityTrainer, trl.SFTTrainer):
        pass

    rows = [row | {"labels": row["input_ids"]} for row in ROWS]
    data = datasets.Dataset.from_list(rows).select_columns(["input_ids", "source"])
    perplexity = {"interval": 0.95} if options.get("packing") else {"group_by": "source"}
    arguments = make_arguments(trl.SFTConfig, max_length=24, **options)
    tokenizer = train_byte_level_tokenizer("a b")
    trainer = CombinedTrainer(
        make_model(),
        arguments,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        perplexity=perplexity,
    )
    trainer.train()
    eval_logs = trainer.evaluate()
    assert arguments.bf16
    with torch.autocast("cpu", torch.bfloat16):
        expected = compute_expected_logs(rows) | compute_expected_logs(rows, "eval_")
        if "group_by" in perplexity:
            expected |= compute_expected_logs(rows[::3], "eval_", "/wiki")
    logs = get_training_logs(trainer)[0] | eval_logs
    assert {key: logs[key] for key in expected} == approx(expected, rel=2e-3)


def make_sft_trainer(perplexity, **options):
    trl = pytest.importorskip("trl")
    trainer_class = type("CombinedTrainer", (PerplexityTrainer, trl.SFTTrainer), {})
    data = datasets.Dataset.from_list(ROWS[:4])
    arguments = make_arguments(trl.SFTConfig, max_length=24, **options)
    tokenizer = train_byte_level_tokenizer("a b")
    return trainer_class(make_llama(), arguments, None, data, data, tokenizer, perplexity=perplexity)


def test_trl_entropy_keeps_key_and_exact_entropy_gets_suffix():
    trainer = make_sft_trainer({"entropy": True, "group_by": "source"})
    with pytest.warns(PerplexityWarning, match="entropy_exact`"):
        trainer.train()
        logs = trainer.evaluate()
    total = sum(logs[f"eval_entropy/{source}"] * logs[f"eval_tokens/{source}"] for source in SOURCES)
    assert logs["eval_entropy_exact"] == approx(total / logs["eval_tokens"])
    assert get_training_logs(trainer)[0]["entropy_exact"] == approx(logs["eval_entropy"], rel=2e-2)


@pytest.mark.parametrize("options", [{"packing": True}, {"eval_packing": True}])
def test_trl_packing_with_column_raises_at_start(options):
    trainer = make_sft_trainer({"group_by": "source"}, eval_strategy="epoch", **options)
    with pytest.raises(UnsupportedStepError, match=r"`group_by='source'`.*`packing=True` joins samples"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_trl_packing_of_training_data_only_keeps_eval_groups():
    trainer = make_sft_trainer({"group_by": "source"}, eval_strategy="epoch", packing=True, eval_packing=False)
    with pytest.warns(PerplexityWarning, match="`packing=True` joins samples"):
        trainer.train()
    assert trainer.state.log_history[1]["eval_tokens/wiki"] == compute_expected_logs(ROWS[:4:3])["tokens_seen"]


def test_mixin_with_trl_dpo_trainer_rejected():
    trl = pytest.importorskip("trl")

    class CombinedTrainer(PerplexityTrainer, trl.DPOTrainer):
        pass

    tokenizer = train_byte_level_tokenizer("a b")
    tokenizer.pad_token = tokenizer.eos_token
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**MODEL_SIZES | {"vocab_size": len(tokenizer)}))
    pairs = datasets.Dataset.from_list(4 * [{"prompt": "a b", "chosen": " a a b", "rejected": " b b"}])
    arguments = make_arguments(trl.DPOConfig)
    trainer = CombinedTrainer(model, copy.deepcopy(model), arguments, train_dataset=pairs, processing_class=tokenizer)
    with pytest.raises(UnsupportedStepError, match="positive and negative token weights, as in DPO"):
        trainer.train()


def test_groups_logged_to_mlflow_file_store(monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"file:{os.getcwd()}/mlruns")
    trainer = make_hf_trainer(ROWS, {"group_by": "source"}, report_to=["mlflow"], eval_strategy="epoch")
    trainer.train()
    assert_logged(mlflow.last_active_run().data.metrics, compute_expected_logs(ROWS[::3], "eval_", ".wiki"))


@pytest.mark.parametrize(("path", "expected"), [("file/sequences", "writable"), ("s3://bucket/sequences", "local")])
def test_invalid_sequences_dir_raises_at_construction(path, expected, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=f"`sequences_dir` must be a {expected} directory"):
        make_hf_trainer(ROWS, {"sequences_dir": path})
