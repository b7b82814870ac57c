"""The `metrics` key of `PerplexityTrainer`'s `perplexity`."""

import pytest
import transformers as hf

from ppl_metrics import Perplexity
from tests.support.hf_models import get_training_logs, make_hf_trainer, make_llama, make_samples, pad_features
from tests.support.models import assert_logged
from tests.support.user_metrics import compute_causal_model_values, make_metrics

pytestmark = pytest.mark.filterwarnings("error::ppl_metrics.PerplexityWarning", "ignore:.*pin_memory")
SAMPLES = make_samples(11)


@pytest.mark.parametrize("collate", [pad_features, hf.DataCollatorWithFlattening()], ids=["padded", "packed"])
def test_metrics_logged_with_loss_and_eval_loss(collate):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "seq_ppl"}
    trainer = make_hf_trainer(SAMPLES, {"metrics": make_metrics()}, collate=collate, **options)
    trainer.train()
    expected = compute_causal_model_values(make_llama(), SAMPLES)
    assert_logged(get_training_logs(trainer)[0], expected)
    assert_logged(trainer.evaluate(), {f"eval_{key}": value for key, value in expected.items()})
    assert trainer.state.best_metric == pytest.approx(expected["seq_ppl"], rel=1e-5)
    assert trainer.args.greater_is_better is False


def test_metric_named_ppl_replaces_default_after_resume():
    perplexity = {"metrics": {"ppl": Perplexity(average="sequence")}}
    options = {"save_strategy": "steps", "save_steps": 1, "train_sampling_strategy": "sequential"}
    make_hf_trainer(SAMPLES, perplexity, max_steps=1, **options).train()
    trainer = make_hf_trainer(SAMPLES, perplexity, **options)
    trainer.train(resume_from_checkpoint=True)
    expected = compute_causal_model_values(make_llama(), SAMPLES[4:])
    assert_logged(get_training_logs(trainer)[-1], {"ppl": expected["seq_ppl"]})
