"""Hugging Face models that return a loss without logits: TRL's fused head, and a head that behaves as Liger's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from ppl_metrics import PerplexityMeter, UnsupportedStepError
from tests.support.helpers import approx, compute_reference_nll
from tests.support.models import assert_logged

hf = pytest.importorskip("transformers")
trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")

from trl.trainer.utils import add_fused_lm_head  # noqa: E402

from ppl_metrics.huggingface import PerplexityTrainer  # noqa: E402
from tests.support import hf_models  # noqa: E402

ROWS = hf_models.make_samples(6)
BATCH = hf_models.pad_features(ROWS)
MAMBA_SIZES = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
ARCHITECTURES = {
    "Llama": {},
    "Cohere": {"logit_scale": 0.5},
    "Granite": {"logits_scaling": 2.0},  # a divisor
    "HyperCLOVAX": {"logits_scaling": 2.0},  # a factor
    "FalconH1": {"lm_head_multiplier": 0.25, "head_dim": 8, **MAMBA_SIZES},
    "Gemma2": {"final_logit_softcapping": 2.0, "head_dim": 8},
    "Mixtral": {"output_router_logits": True, "router_aux_loss_coef": 1.0},
}


class PerplexitySFTTrainer(PerplexityTrainer, trl.SFTTrainer):
    pass


def make_model(architecture="Llama", **overrides):
    options = hf_models.MODEL_SIZES | {"num_key_value_heads": 2, "initializer_range": 0.5, "use_cache": False}
    options |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | ARCHITECTURES[architecture] | overrides
    return getattr(hf, f"{architecture}ForCausalLM")(getattr(hf, f"{architecture}Config")(**options))


def make_sft_trainer(model, rows=ROWS, perplexity=None, **options):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(index): index for index in range(50)}))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="0", bos_token="1", eos_token="2")
    data = datasets.Dataset.from_list(rows).select_columns(["input_ids", "labels"])
    arguments = hf_models.make_arguments(trl.SFTConfig, **options)
    return PerplexitySFTTrainer(model, arguments, None, data, data, tokenizer, perplexity=perplexity or {})


@torch.no_grad()
def compute_expected_metrics(model, batch=BATCH):
    labels = batch["labels"][:, 1:]
    logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].double()
    rows, ids = logits[labels >= 0], labels[labels >= 0]
    return {
        "ce": compute_reference_nll(rows, ids).mean(),
        "accuracy": (rows.argmax(-1) == ids).double().mean().item(),
        "entropy": torch.special.entr(rows.softmax(-1)).sum(-1).mean().item(),
    }


def assert_sft_metrics(model, **options):
    expected = compute_expected_metrics(model)
    trainer = make_sft_trainer(model, perplexity={"accuracy": True}, bf16=False, **options)
    trainer.train()
    assert_logged(hf_models.get_training_logs(trainer)[0], {key: expected[key] for key in ("ce", "accuracy")})
    assert_logged(trainer.evaluate(), {"eval_ce": expected["ce"]})


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sft_trainer_exact_for_architecture(architecture):
    assert_sft_metrics(make_model(architecture))


def test_sft_trainer_exact_with_dft_loss():
    assert_sft_metrics(make_model(), loss_type="dft")


def test_sft_trainer_exact_with_default_precision():
    model = make_model()
    with torch.autocast("cpu", torch.bfloat16):
        expected = compute_expected_metrics(model)["ce"]
    assert expected != approx(compute_expected_metrics(model)["ce"])
    trainer = make_sft_trainer(model, per_device_train_batch_size=len(ROWS), per_device_eval_batch_size=len(ROWS))
    assert trainer.args.bf16
    trainer.train()
    assert [hf_models.get_training_logs(trainer)[0]["ce"], trainer.evaluate()["eval_ce"]] == approx([expected] * 2)


@pytest.mark.parametrize(
    ("architecture", "fields", "has_second_matmul"),
    [("Granite", ("log_probs", "entropy", "is_top1"), False), ("Gemma2", ("log_probs",), True)],
)
@pytest.mark.parametrize("is_shifted", [False, True])
def test_fused_head_predictions(architecture, fields, has_second_matmul, is_shifted):
    model, batch = make_model(architecture), copy.deepcopy(BATCH)
    batch["labels"][0, 3] = model(batch["input_ids"][:1]).logits[0, 2].argmax()  # so that the accuracy is not 0
    expected = compute_expected_metrics(model, batch)
    if is_shifted:
        batch["shift_labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    add_fused_lm_head(model, outputs=fields)
    meter = PerplexityMeter(accuracy=True, entropy=True)
    with FlopCounterMode(display=False) as plain_counter:
        model(**batch, fused_lm_head=True)
    with FlopCounterMode(display=False) as counter, meter.watch(batch) as step:
        step.outputs = model(**batch, fused_lm_head=True).loss
    assert_logged(meter.compute(), expected)
    assert (counter.get_total_flops() > plain_counter.get_total_flops()) == has_second_matmul


def test_fused_head_with_scale_rejected_without_prediction_fields():
    model, meter = make_model("Granite"), PerplexityMeter(entropy=True)
    add_fused_lm_head(model)
    with pytest.raises(UnsupportedStepError), meter.watch(BATCH):
        model(**BATCH, fused_lm_head=True)


def test_fused_head_respects_mask_on_log_probs():
    model, meter = make_model(), PerplexityMeter()
    expected = compute_expected_metrics(model, {key: value[:2] for key, value in BATCH.items()})
    add_fused_lm_head(model)
    with meter.watch(BATCH):
        model(**BATCH, fused_lm_head=True).log_probs[:2].sum().neg().backward()
    assert_logged(meter.compute(), {"ce": expected["ce"]})


class OpaqueHeadModel(hf.LlamaForCausalLM):
    """Returns only a loss, as a model that Liger has patched. As in accelerate, autocast is inside `forward`."""

    scale = 1.0
    uses_autocast = False

    def forward(self, input_ids, attention_mask, labels):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.uses_autocast):
            hidden = self.model(input_ids, attention_mask).last_hidden_state
            with torch._C.DisableTorchFunction():
                logits = F.linear(hidden, self.lm_head.weight)[:, :-1].double() * self.scale
                return {"loss": F.cross_entropy(logits.transpose(1, 2), labels[:, 1:]).float()}


def test_opaque_head_rescored_under_autocast_of_model():
    model, meter = hf_models.make_llama(OpaqueHeadModel), PerplexityMeter(entropy=True)
    model.uses_autocast = True
    for _ in range(2):
        with meter.watch(BATCH):
            loss = model(**BATCH)["loss"]
    assert_logged(meter.compute(), {"ce": loss.item()})


def test_opaque_head_with_scale_rejected_on_small_16_bit_logits():
    model = hf_models.make_llama(OpaqueHeadModel)
    model.lm_head.weight.data *= 0.01
    model.uses_autocast = True
    unscaled_loss = model(**BATCH)["loss"].item()
    model.scale = 0.25
    with pytest.raises(UnsupportedStepError), PerplexityMeter().watch(BATCH):
        scaled_loss = model(**BATCH)["loss"].item()
    assert scaled_loss == pytest.approx(unscaled_loss, rel=2e-3)


def test_opaque_head_with_scale_rejected_once_logits_grow():
    model, meter = hf_models.make_llama(OpaqueHeadModel), PerplexityMeter(entropy=True)
    model.scale = 0.25
    model.lm_head.weight.data *= 1e-4
    with meter.watch(BATCH):
        model(**BATCH)
    model.lm_head.weight.data *= 1e4
    with pytest.raises(UnsupportedStepError, match="no longer matches"), meter.watch(BATCH):
        model(**BATCH)
