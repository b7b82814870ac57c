"""Check `PerplexityTrainer` on every causal architecture in transformers, under `Trainer` and TRL's `SFTTrainer`.

    nice python benchmarks/architectures.py results.json &        # all architectures that have no result yet
    nice python benchmarks/architectures.py results.json --retry  # also those that gave no correct value
    python benchmarks/architectures.py results.json llama gemma2  # these model types

Each architecture is built at a tiny size, trained for two steps with a learning rate of 0, and evaluated. `ce` and
`eval_ce` are compared with a float64 cross-entropy of the logits of the model's own `forward`. The libraries are
imported once, and each architecture runs in a forked process with a timeout. The exit status is 1 if any is wrong.
"""

import argparse
import collections
import contextlib
import copy
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import datasets
import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf
import trl
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ppl_metrics import UnsupportedStepError
from ppl_metrics.huggingface import PerplexityTrainer

STATUSES = {
    "exact": "equal to the float64 value",
    "trainer differs": "equal to the trainer's own loss, which is not the NLL of the model's logits",
    "rejected": "`UnsupportedStepError`",
    "wrong": "any other value, or an exception that the plain trainer does not raise",
    "does not run": "the plain trainer raises an exception too",
    "does not build": "no tiny configuration was found",
    "timeout": "the process was stopped",
}
FINAL_STATUSES = {"exact", "trainer differs"}
TOLERANCE = 1e-5  # nats, and so the relative error of the perplexity
MAX_PARAMETER_COUNT = 20_000_000
VOCAB_SIZE = 64
BATCH_SIZE = 2

# Each value replaces the attributes of these names that a configuration or its sub-configurations have.
TINY_SETTINGS = [
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (32, "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim"),
    (32, "intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp"),
    (32, "expert_ffn_hidden_size dense_intermediate_size lru_width attention_hidden_size"),
    (32, "hidden_size_global adapter_in_dim adapter_out_dim"),
    (64, "mamba_d_ssm"),
    (2, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers"),
    (2, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    (
        2,
        "num_key_value_heads num_kv_heads linear_num_key_heads linear_num_value_heads linear_num_heads",
    ),
    (16, "head_dim d_head kv_channels global_head_dim v_head_dim linear_key_head_dim linear_value_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim kv_lora_rank q_lora_rank"),
    (8, "linear_head_dim hidden_size_per_layer_input"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts"),
    (1, "n_shared_experts n_group topk_group n_groups mamba_n_groups"),
    (8, "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size"),
    (4, "mamba_n_heads mamba_num_heads n_mamba_heads"),
    (16, "mamba_d_head mamba_head_dim"),
    (0, "num_kv_shared_layers pad_token_id pad_index"),
    (1, "bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
    (True, "is_decoder causal"),
    (0.2, "initializer_range init_std"),
]
TINY_VALUES = {name: value for value, names in TINY_SETTINGS for name in names.split()}
OVERRIDES = {  # by model type
    "blt": {"encoder_hash_byte_group_vocab": 32},
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "kolibri1_1": {"index_num_heads": 1, "num_key_value_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"head_dim": 12, "num_key_value_heads": 1},
    "mpt": {"logit_scale": None},  # TRL applies this setting, but the model ignores it
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 64},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1},
}

# Neutral defaults would hide a transformation of the logits that the metric omits.
LOGIT_SETTINGS = {"logit_scale": 0.5, "logits_scaling": 2.0, "lm_head_multiplier": 0.25}


class PerplexitySFTTrainer(PerplexityTrainer, trl.SFTTrainer):
    pass


TRAINERS = {  # name -> (plain class, class with perplexity, arguments class)
    "Trainer": (hf.Trainer, PerplexityTrainer, hf.TrainingArguments),
    "SFTTrainer": (trl.SFTTrainer, PerplexitySFTTrainer, trl.SFTConfig),
}


def get_tiny_options(config, keeps_depth):
    """Return the constructor arguments that shrink `config`, remove its dropout and transform its logits."""
    values = TINY_VALUES | LOGIT_SETTINGS
    options = {}
    for name, default in vars(config).items():
        if isinstance(default, hf.PreTrainedConfig):
            options[name] = {"model_type": default.model_type, **get_tiny_options(default, keeps_depth)}
        elif name in values and not isinstance(default, list | tuple) and not (keeps_depth and "layer" in name):
            options[name] = values[name]
        elif isinstance(default, float) and any(word in name for word in ("drop", "jitter")):
            options[name] = 0.0
    if "qk_rope_head_dim" in options and "head_dim" in options:  # multi-head latent attention rotates `head_dim`
        options["head_dim"] = options["qk_rope_head_dim"]
    return options | OVERRIDES.get(config.model_type, {})


def build_model(model_type):
    """Build a model with two layers or, if its pattern of layer types needs more, with its default number."""
    model_class = getattr(hf, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    config_class = model_class.config_class
    errors = []
    for keeps_depth in (False, True):
        try:
            config = config_class(**get_tiny_options(config_class(), keeps_depth))
            with torch.device("meta"):
                parameter_count = model_class(copy.deepcopy(config)).num_parameters()
            if parameter_count > MAX_PARAMETER_COUNT:
                raise ValueError(f"Expected at most {MAX_PARAMETER_COUNT:,} parameters, but got {parameter_count:,}.")
            torch.manual_seed(0)
            model = model_class(config).eval()
            return model, compute_reference_ce(model)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def build_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCAB_SIZE)}))
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w0", bos_token="w1", eos_token="w2")


def build_rows():
    """Return two batches with padding and different token counts."""
    generator = torch.Generator().manual_seed(1)
    sequences = [torch.randint(5, VOCAB_SIZE, (length,), generator=generator).tolist() for length in (8, 5, 4, 7)]
    return [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in sequences]


@torch.no_grad()
def compute_reference_ce(model):
    """Return the float64 cross-entropy by shift. Some decoders, such as BART's, expect labels that are shifted."""
    rows, collate = build_rows(), hf.DataCollatorForSeq2Seq(build_tokenizer())
    losses = {1: [], 0: []}
    for start in range(0, len(rows), BATCH_SIZE):
        batch = collate(rows[start : start + BATCH_SIZE])
        labels = batch.pop("labels")
        logits = model(**batch, use_cache=False).logits.double()
        for shift, chunks in losses.items():
            target = labels[:, shift:]
            chunks.append(
                F.cross_entropy(logits[:, : target.shape[1]][target >= 0], target[target >= 0], reduction="none")
            )
    return {shift: torch.cat(chunks).mean().item() for shift, chunks in losses.items()}


def run_trainer(trainer_class, arguments_class, model):
    """Train and evaluate a copy of `model`, and return the logged values."""
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = arguments_class(
            output_directory,
            learning_rate=0.0,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=BATCH_SIZE,
            train_sampling_strategy="sequential",
            logging_strategy="epoch",
            save_strategy="no",
            bf16=False,
            gradient_checkpointing=False,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        tokenizer, dataset = build_tokenizer(), datasets.Dataset.from_list(build_rows())
        collate = None if issubclass(trainer_class, trl.SFTTrainer) else hf.DataCollatorForSeq2Seq(tokenizer)
        trainer = trainer_class(copy.deepcopy(model), arguments, collate, dataset, dataset, tokenizer)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
        logs = trainer.state.log_history[0] | trainer.evaluate()
        return logs, trainer


def compute_trainer_ce(trainer):
    """Return the token-weighted mean of the losses that `trainer` computes."""
    batches = list(trainer.get_eval_dataloader())
    token_counts = [int((batch["labels"][:, 1:] >= 0).sum()) for batch in batches]
    losses = [trainer.prediction_step(trainer.model, batch, True)[0].item() for batch in batches]
    return sum(loss * count for loss, count in zip(losses, token_counts, strict=True)) / sum(token_counts)


def check_trainer(name, model, expected_by_shift):
    """Return a status and its details."""
    plain_class, trainer_class, arguments_class = TRAINERS[name]
    try:
        logs, trainer = run_trainer(trainer_class, arguments_class, model)
    except Exception as error:
        try:
            run_trainer(plain_class, arguments_class, model)
        except Exception as plain_error:
            return "does not run", format_error(plain_error)
        return "rejected" if isinstance(error, UnsupportedStepError) else "wrong", format_error(error)

    actual = [logs.get(key, float("nan")) for key in ("ce", "eval_ce")]
    shift = sum(len(row["labels"]) for row in build_rows()) > logs.get("eval_tokens", 0)
    expected = expected_by_shift[shift]
    details = f"ce {actual[0]:.6f}, eval_ce {actual[1]:.6f}, expected {expected:.6f} with a shift of {shift:d}"
    if all(abs(value - expected) <= TOLERANCE for value in actual):
        return "exact", details
    trainer_ce = compute_trainer_ce(trainer)
    is_trainer_loss = all(abs(value - trainer_ce) <= TOLERANCE for value in actual)
    return "trainer differs" if is_trainer_loss else "wrong", f"{details}, trainer's loss {trainer_ce:.6f}"


def format_error(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


def check_architecture(model_type):
    """Return a status and its details for each trainer."""
    try:
        model, expected_by_shift = build_model(model_type)
    except Exception as error:
        return dict.fromkeys(TRAINERS, ("does not build", format_error(error)))
    return {name: check_trainer(name, model, expected_by_shift) for name in TRAINERS}


def check_in_subprocess(model_type, timeout):
    with multiprocessing.get_context("fork").Pool(1) as pool, contextlib.suppress(multiprocessing.TimeoutError):
        return pool.apply_async(check_architecture, (model_type,)).get(timeout)
    return dict.fromkeys(TRAINERS, ("timeout", f"No result after {timeout} s."))


def print_summary(results):
    for name in TRAINERS:
        by_status = collections.defaultdict(list)
        for model_type, result in results.items():
            by_status[result[name][0]].append(model_type)
        print(f"{name}, {len(results)} architectures")
        for status, description in STATUSES.items():
            model_types = "" if status == "exact" else " ".join(by_status[status])
            print(f"  {len(by_status[status]):3} {status} ({description}) {model_types}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results_path", type=Path, help="a JSON file, which is updated after each architecture")
    parser.add_argument("model_types", nargs="*", choices=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), metavar="model_type")
    parser.add_argument("--retry", action="store_true", help="also repeat the architectures that gave no correct value")
    parser.add_argument("--timeout", type=float, default=120, help="in seconds, per architecture")
    arguments = parser.parse_args()
    results = json.loads(arguments.results_path.read_text()) if arguments.results_path.exists() else {}

    def is_pending(model_type):
        statuses = {status for status, _ in results.get(model_type, {}).values()}
        return not statuses or (arguments.retry and statuses - FINAL_STATUSES)

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    datasets.disable_progress_bars()
    check_architecture("llama")  # so that the forked processes inherit the lazy imports
    gc.freeze()  # each Trainer runs the garbage collector, which would otherwise visit all imported objects
    for model_type in arguments.model_types or filter(is_pending, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        results[model_type] = check_in_subprocess(model_type, arguments.timeout)
        arguments.results_path.write_text(json.dumps(results, indent=1))
    gc.unfreeze()
    print_summary(results)
    sys.exit(any(status == "wrong" for result in results.values() for status, _ in result.values()))


if __name__ == "__main__":
    main()
