"""The `metrics` option on several ranks, with duplicate samples, replicas and a resume."""

import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from ppl_metrics import PerplexityCallback, PerplexityMeter
from tests.support.helpers import capture_warnings
from tests.support.launching import on_ranks
from tests.support.models import Bigram, assert_logged, make_loader, make_logit_table, make_tokens
from tests.support.parallel import make_parallel_trainer
from tests.support.user_metrics import (
    FailingMetric,
    compute_bigram_values,
    compute_causal_model_values,
    make_metrics,
)


@on_ranks(2)
def test_callback_metrics_exclude_duplicates_across_resume(world_size):
    data = make_tokens(13)

    def save_checkpoint(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 1:
            trainer.save_checkpoint("metrics.ckpt")

    def run_epoch(*callbacks, ckpt_path=None):
        trainer = make_parallel_trainer(PerplexityCallback(metrics=make_metrics()), *callbacks)
        sampler = DistributedSampler(data[0], shuffle=False)
        loader = make_loader(*data, batch_size=2, loader_class=StatefulDataLoader, sampler=sampler)
        trainer.fit(Bigram(), loader, make_loader(*data, batch_size=3), ckpt_path=ckpt_path)
        assert_logged(trainer, compute_bigram_values(*data, "train_"), compute_bigram_values(*data, "val_"))

    run_epoch(LambdaCallback(on_train_batch_end=save_checkpoint))
    run_epoch(ckpt_path="metrics.ckpt")


@on_ranks(2)
def test_meter_metrics_count_replicas_and_empty_ranks_once(world_size):
    x, y = make_tokens(9)
    for updating_ranks in ([0, 1], [1]):
        meter = PerplexityMeter(metrics=make_metrics())
        if dist.get_rank() in updating_ranks:
            meter.update(make_logit_table()[x], y)
        assert_logged(meter.compute(), compute_bigram_values(x, y))


@on_ranks(2)
def test_metric_failing_on_one_rank_omitted_on_all(world_size):
    x, y = make_tokens(14)
    rows = y.eq(10).any(1) == dist.get_rank()
    meter = PerplexityMeter(metrics=make_metrics() | {"failing": FailingMetric()})
    _, update_messages = capture_warnings(meter.update, make_logit_table()[x[rows]], y[rows])
    result, compute_messages = capture_warnings(meter.compute)
    assert "failing" not in result
    assert len(update_messages + compute_messages) == 1
    assert_logged(result, compute_bigram_values(x, y))


@on_ranks(3, launcher="accelerate")
def test_trainer_metrics_exclude_duplicates(world_size):
    from tests.support.hf_models import make_hf_trainer, make_llama, make_samples

    samples = make_samples(11)
    logs = make_hf_trainer(samples, {"metrics": make_metrics()}).evaluate()
    assert_logged(logs, compute_causal_model_values(make_llama(), samples, "eval_"))
