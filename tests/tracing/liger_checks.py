"""Tests with the Liger kernels, run in a subprocess because TRITON_INTERPRET must be set before importing Triton."""

import pytest
import pytorch_lightning as pl
import torch
import transformers
import triton.language as tl
from liger_kernel.transformers import LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss
from liger_kernel.transformers.functional import liger_cross_entropy
from liger_kernel.transformers.model import falcon_h1, gemma2
from liger_kernel.transformers.model.llama import lce_forward

from ppl_metrics import PerplexityCallback, PerplexityMeter, UnsupportedStepError
from tests.support import hf_models
from tests.support.models import assert_logged, make_trainer
from tests.support.tracing import (
    PAD,
    VOCAB_SIZE,
    CausalModel,
    assert_metrics_match,
    compute_meter_metrics,
    make_padded_ids,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDS = make_padded_ids(rows=3, length=6).to(DEVICE)
X, Y = IDS[:, :-1], IDS[:, 1:]
BATCH = {"input_ids": IDS, "attention_mask": (IDS != PAD).long(), "labels": IDS.masked_fill(IDS == PAD, -100)}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SETTINGS = [{}, {"label_smoothing": 0.1, "lse_square_scale": 0.01}, {"reduction": "sum"}, {"reduction": "none"}]


def trace_two_steps(step, batch=IDS):
    """Return the per-step metrics of two steps: the first verifies the hypothesis and the second reuses it."""
    meter = PerplexityMeter()
    for _ in range(2):
        with meter.watch(batch):
            step().sum().backward()
    return {key: value / (2 if key == "tokens" else 1) for key, value in compute_meter_metrics(meter).items()}


@pytest.mark.parametrize("settings", SETTINGS)
def test_liger_cross_entropy_matches_reference(settings):
    model, loss_module = CausalModel().to(DEVICE), LigerCrossEntropyLoss(ignore_index=PAD, **settings)
    assert_metrics_match(trace_two_steps(lambda: loss_module(model(X).flatten(0, 1), Y.flatten())), model(X), Y)


@pytest.mark.parametrize("settings", SETTINGS[:3])
def test_liger_fused_linear_matches_reference(settings):
    model, head = CausalModel().to(DEVICE), torch.nn.Linear(VOCAB_SIZE, VOCAB_SIZE).to(DEVICE)
    loss_module = LigerFusedLinearCrossEntropyLoss(ignore_index=PAD, **settings)
    assert_metrics_match(
        trace_two_steps(lambda: loss_module(head.weight, model(X).flatten(0, 1), Y.flatten(), head.bias)),
        head(model(X)),
        Y,
    )


class PatchedLlama(transformers.LlamaForCausalLM):
    forward = lce_forward


@pytest.mark.parametrize("kwargs", [{}, {"num_items_in_batch": torch.tensor(50)}, {"label_smoothing": 0.1}])
def test_liger_patched_llama_matches_reference(kwargs):
    model = make_patched_model(PatchedLlama)
    assert model(**BATCH).logits is None
    assert_metrics_match(trace_two_steps(lambda: model(**BATCH, **kwargs).loss, BATCH), model(IDS).logits[:, :-1], Y)


class PatchedGemma2(transformers.Gemma2ForCausalLM):
    forward = gemma2.lce_forward


class PatchedFalconH1(transformers.FalconH1ForCausalLM):
    forward = falcon_h1.lce_forward


def make_patched_model(model_class, **options):
    options |= {"vocab_size": VOCAB_SIZE, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.5}
    return model_class(model_class.config_class(**SIZES, **options, use_cache=False)).to(DEVICE)


def test_liger_patched_model_with_softcap_matches_reference(monkeypatch):
    if DEVICE == "cpu":  # Triton's interpreter has no `libdevice.tanh`
        monkeypatch.setattr("liger_kernel.ops.cross_entropy.tanh", lambda x: 2 / (1 + tl.exp(-2 * x)) - 1)
    model = make_patched_model(PatchedGemma2, final_logit_softcapping=2.0)
    assert_metrics_match(trace_two_steps(lambda: model(**BATCH).loss, BATCH), model(IDS).logits[:, :-1], Y)


def test_liger_patched_model_with_scale_is_rejected():
    sizes = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
    model = make_patched_model(PatchedFalconH1, lm_head_multiplier=0.25, **sizes)
    with pytest.raises(UnsupportedStepError, match="mean_nll"):
        trace_two_steps(lambda: model(**BATCH).loss, BATCH)


def test_liger_overwritten_logits_are_rejected():
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = CausalModel()

        def training_step(self, ids, batch_idx):
            logits, target = self.model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()
            return {"loss": liger_cross_entropy(logits, target), "logits": logits, "target": target}

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    with pytest.raises(ValueError, match="overwritten"):
        make_trainer(PerplexityCallback(), accelerator=DEVICE, devices=1).fit(
            Module(), torch.utils.data.DataLoader(IDS, 3)
        )


@pytest.mark.filterwarnings("error:PerplexityTrainer")
def test_liger_with_transformers_trainer():
    samples = hf_models.make_samples(5)
    trainer = hf_models.make_hf_trainer(samples, model=hf_models.make_llama(PatchedLlama), use_cpu=DEVICE == "cpu")
    trainer.train()
    trainer.args.use_liger_kernel = True  # evaluation then computes no logits either
    assert_logged(hf_models.get_training_logs(trainer)[0], hf_models.compute_expected_logs(samples))
    assert_logged(trainer.evaluate(), hf_models.compute_expected_logs(samples, "eval_"))
