"""Small, randomly initialized Hugging Face models, datasets, and float64 reference metrics."""

import math

import numpy as np
import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from ppl_metrics.huggingface import PerplexityTrainer
from tests.support.helpers import compute_reference_nll

MODEL_SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
SOURCES = ("wiki", "code", "日本語")


def make_llama(model_class=hf.LlamaForCausalLM, **options):
    torch.manual_seed(0)
    return model_class(hf.LlamaConfig(**MODEL_SIZES, initializer_range=0.5, use_cache=False, **options))


def make_samples(sample_count, length=None):
    """Return samples whose first two tokens are a prompt. Their lengths vary unless `length` is set."""
    generator = torch.Generator().manual_seed(sample_count)
    rows = []
    for index in range(sample_count):
        ids = torch.randint(1, 50, (length or 5 + index % 7,), generator=generator).tolist()
        rows.append({"input_ids": ids, "labels": [-100, -100, *ids[2:]], "source": SOURCES[index % 3], "id": index})
    return rows


def pad_features(features):
    ids, labels = ([torch.tensor(feature[key]) for feature in features] for key in ("input_ids", "labels"))
    ids = pad_sequence(ids, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": pad_sequence(labels, True, -100)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


def make_arguments(arguments_class=hf.TrainingArguments, **options):
    """Create training arguments. The default learning rate is 0, so the initial model gives the expected values."""
    defaults = {"output_dir": "out", "use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.0}
    defaults |= {"num_train_epochs": 1, "logging_strategy": "epoch", "save_strategy": "no"}
    defaults |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    return arguments_class(**defaults | options)


def make_hf_trainer(
    rows,
    perplexity=None,
    *,
    model=None,
    trainer_class=PerplexityTrainer,
    collate=pad_features,
    trainer_options=None,
    **options,
):
    kwargs = {"train_dataset": rows, "eval_dataset": rows, "data_collator": collate, **(trainer_options or {})}
    if perplexity is not None:
        kwargs["perplexity"] = perplexity
    return trainer_class(model or make_llama(), make_arguments(**options), **kwargs)


def compute_expected_logs(rows, prefix="", suffix="", model=None):
    """Compute reference metrics by scoring one unpadded sample at a time."""
    model = (model or make_llama()).eval()
    losses = []
    for row in rows:
        labels = torch.tensor(row["labels"][1:])
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        losses += compute_reference_nll(logits, labels)[labels != -100].tolist()
    count_key = "tokens" if prefix else "tokens_seen"
    metrics = {"ppl": math.exp(np.mean(losses)), "ce": np.mean(losses), count_key: len(losses)}
    return {prefix + key + suffix: value for key, value in metrics.items()}


def get_training_logs(trainer):
    return [logs for logs in trainer.state.log_history if "loss" in logs]
