"""`PerplexityTrainer` with custom collators, patched methods and external teachers."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from ppl_metrics import UnsupportedStepError
from ppl_metrics.huggingface import PerplexityTrainer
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


def tokenize_features(features):
    ids = [[int(word) for word in feature.pop("text").split()] for feature in features]
    return [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in ids]


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("is_tokenized", [True, False])
@pytest.mark.parametrize("join_features", [pad_features, hf.DataCollatorWithFlattening()], ids=["padded", "packed"])
def test_custom_collator_keeps_groups_unless_sorted(join_features, is_tokenized, is_sorted):
    def collate(features):
        features = features if is_tokenized else tokenize_features(features)
        return join_features(sorted(features, key=lambda feature: -len(feature["input_ids"]) * is_sorted))

    texts = [{"text": " ".join(map(str, row["input_ids"])), "source": row["source"]} for row in ROWS]
    trainer = make_hf_trainer(
        ROWS if is_tokenized else texts, {"group_by": "source"}, collate=collate, remove_unused_columns=False
    )
    if is_sorted:
        with pytest.raises(UnsupportedStepError, match="the collator reordered the samples"):
            trainer.evaluate()
    else:
        assert_logged(trainer.evaluate(), compute_expected_logs(ROWS[::3], "eval_", "/wiki"))


@pytest.mark.parametrize("owner", [hf.Trainer, PerplexityTrainer])
def test_steps_patched_on_class_are_called(owner):
    trainer = make_hf_trainer(ROWS, eval_strategy="epoch")
    with (
        mock.patch.object(owner, "training_step", autospec=True, side_effect=owner.training_step) as training_step,
        mock.patch.object(owner, "prediction_step", wraps=hf.Trainer.prediction_step.__get__(trainer)) as eval_step,
    ):
        trainer.train()
    assert (training_step.call_count, eval_step.call_count) == (2, 2)
    assert_logged(get_training_logs(trainer)[0], compute_expected_logs(ROWS))
    assert_logged(trainer.state.log_history[1], compute_expected_logs(ROWS, "eval_"))


def test_external_teacher_excluded_before_training():
    teacher = make_llama(hidden_act="relu")

    class DistillationTrainer(PerplexityTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            with torch.no_grad():
                teacher_logits = teacher(**inputs).logits
            outputs = model(**inputs)
            loss = outputs.loss + F.mse_loss(outputs.logits, teacher_logits)
            return (loss, outputs) if return_outputs else loss

    trainer = make_hf_trainer(ROWS, trainer_class=DistillationTrainer)
    assert_logged(trainer.evaluate(), compute_expected_logs(ROWS, "eval_"))


def test_evaluate_arguments_of_base_class_are_passed_unchanged():
    class ExampleTrainer(hf.Trainer):
        def evaluate(self, eval_dataset=None, eval_examples=None):
            return super().evaluate(eval_dataset) | {"examples": eval_examples}

    trainer = make_hf_trainer(ROWS, trainer_class=type("CombinedTrainer", (PerplexityTrainer, ExampleTrainer), {}))
    assert_logged(trainer.evaluate(ROWS[:3], 3), compute_expected_logs(ROWS[:3], "eval_"), {"examples": 3})
