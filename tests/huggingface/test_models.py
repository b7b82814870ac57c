"""`PerplexityCallback` with small, unmodified Hugging Face models that are called with `labels=`."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from ppl_metrics import PerplexityCallback
from tests.support.helpers import approx, compute_reference_ce, compute_reference_ppl
from tests.support.models import assert_logged, make_trainer

hf = pytest.importorskip("transformers")

MODEL_CONFIG = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
MODEL_CONFIG |= {"initializer_range": 0.5}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**MODEL_CONFIG)),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**MODEL_CONFIG, num_key_value_heads=2, output_router_logits=True, router_aux_loss_coef=1.0)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**MODEL_CONFIG)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    ),
}


class ModelWrapper(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model, self.is_causal = MODELS[name](), name not in ("bert", "t5")
        self.logits_and_labels = {True: [], False: []}

    def training_step(self, batch, batch_idx):
        outputs = self.model(**batch)
        logits, labels = outputs.logits.detach(), batch["labels"]
        self.logits_and_labels[self.training].append(
            (logits[:, :-1], labels[:, 1:]) if self.is_causal else (logits, labels)
        )
        return outputs.loss

    def validation_step(self, batch, batch_idx):
        self.training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def get_logits_and_labels(self, training):
        return [torch.cat(column) for column in zip(*self.logits_and_labels[training], strict=True)]


def make_batches(left_padding=0):
    ids = torch.randint(1, 50, (10, 9))
    attention_mask = (torch.arange(9) < torch.randint(6, 10, (10, 1))) & (torch.arange(9) >= left_padding)
    labels = ids.masked_fill(~attention_mask | (torch.arange(9) == left_padding), -100)
    rows = [
        {"input_ids": i, "attention_mask": m.long(), "labels": y}
        for i, m, y in zip(ids, attention_mask, labels, strict=True)
    ]
    return DataLoader(rows, batch_size=4)


def fit_and_assert_metrics(module, **options):
    trainer = make_trainer(num_sanity_val_steps=0, **options)
    trainer.fit(module, make_batches(), make_batches())
    for stage, training in (("train", True), ("val", False)):
        logits, labels = module.get_logits_and_labels(training)
        assert_logged(
            trainer,
            {f"{stage}_ce": compute_reference_ce(logits, labels), f"{stage}_tokens": (labels != -100).sum().item()},
        )


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", MODELS)
def test_metrics_exact_for_model_and_precision(name, precision):
    fit_and_assert_metrics(ModelWrapper(name), precision=precision)


@pytest.mark.parametrize("reentrant", [False, True])
def test_metrics_with_gradient_checkpointing(reentrant):
    module = ModelWrapper("llama")
    module.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    fit_and_assert_metrics(module)


def test_metrics_with_fullgraph_compile():
    torch.compiler.reset()
    module = ModelWrapper("llama")
    module.model = torch.compile(module.model, backend="aot_eager", fullgraph=True)
    fit_and_assert_metrics(module)


@pytest.mark.parametrize("padding", [0, 2])
def test_positions_exclude_left_padding(padding):
    module, callback = ModelWrapper("llama"), PerplexityCallback(by_position=True)
    (logged,) = make_trainer(callback).validate(module, make_batches(padding), verbose=False)
    logits, labels = (column[:, padding:] for column in module.get_logits_and_labels(False))
    assert logged["val_ppl"] == approx(compute_reference_ppl(logits, labels))
    assert logged["val_ce_position/1-1"] == approx(compute_reference_ce(logits[:, :1], labels[:, :1]))
    assert logged["val_ce_position/4-7"] == approx(compute_reference_ce(logits[:, 3:7], labels[:, 3:7]))


@pytest.mark.parametrize("name", MODELS)
def test_backbone_runs_untraced(name):
    module, mode_counts = ModelWrapper(name), []
    for layer in (module.model.get_input_embeddings(), module.model.get_output_embeddings()):
        layer.register_forward_pre_hook(
            lambda *_: mode_counts.append(len(torch.overrides._get_current_function_mode_stack()))
        )
    make_trainer(limit_val_batches=1).validate(module, make_batches(), verbose=False)
    assert (max(mode_counts[:-1], default=0), mode_counts[-1]) == (0, 1)


@pytest.mark.parametrize("method", ["PrefixTuningConfig", "PromptTuningConfig", "LoraConfig"])
def test_peft_base_model_not_treated_as_teacher(method):
    peft = pytest.importorskip("peft")
    module, outputs = ModelWrapper("llama"), []
    settings = {} if method == "LoraConfig" else {"num_virtual_tokens": 3}
    module.model = peft.get_peft_model(module.model, getattr(peft, method)(task_type="CAUSAL_LM", **settings))
    module.model.register_forward_hook(lambda m, args, out: outputs.append(out))
    loader = make_batches()
    (logged,) = make_trainer().validate(module, loader, verbose=False)
    token_counts = [(batch["labels"][:, 1:] >= 0).sum().item() for batch in loader]
    assert logged["val_ce"] == approx(
        sum(out.loss.item() * n for out, n in zip(outputs, token_counts, strict=True)) / sum(token_counts)
    )
    trainer = make_trainer()
    trainer.fit(module, loader, loader)
    assert_logged(trainer, {"train_tokens": sum(token_counts), "val_tokens": sum(token_counts)})
