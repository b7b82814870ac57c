"""Duplicate samples under the samplers, collators and dataloader wrappers that transformers' Trainer is used with."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from transformers import default_data_collator
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

from ppl_metrics import PerplexityMeter
from ppl_metrics.huggingface import PerplexityTrainer
from tests.distributed.test_duplicates import LoaderWrapper
from tests.support.helpers import capture_warnings
from tests.support.hf_models import Stream, compute_expected_logs, get_training_logs, make_hf_trainer, make_samples
from tests.support.launching import on_ranks
from tests.support.models import assert_logged


class LoaderWrappingTrainer(PerplexityTrainer):
    def get_train_dataloader(self):
        return LoaderWrapper(super().get_train_dataloader())

    def get_eval_dataloader(self, eval_dataset=None):
        return LoaderWrapper(super().get_eval_dataloader(eval_dataset))


@on_ranks(3, launcher="accelerate")
def test_trainer_drops_duplicates_of_rebalancing_sampler(world_size):
    rows = make_samples(14)
    options = {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    for trainer_class in (PerplexityTrainer, LoaderWrappingTrainer):
        trainer = make_hf_trainer(rows, trainer_class=trainer_class, per_device_train_batch_size=2, **options)
        assert capture_warnings(trainer.train)[1] == []
        expected = compute_expected_logs(rows)
        assert_logged(get_training_logs(trainer)[0], expected)
        assert_logged(get_training_logs(trainer)[1], expected | {"tokens_seen": 2 * expected["tokens_seen"]})


@on_ranks(3, launcher="accelerate")
def test_trainer_drops_duplicates_behind_wrapper_without_dataset(world_size):
    rows = make_samples(17)
    trainer = make_hf_trainer(rows, trainer_class=LoaderWrappingTrainer, gradient_accumulation_steps=2)
    assert capture_warnings(trainer.train)[1] == []
    assert_logged(get_training_logs(trainer)[0], compute_expected_logs(rows))
    assert_logged(trainer.evaluate(), compute_expected_logs(rows, "eval_"))


@on_ranks(3, launcher="accelerate")
def test_trainer_drops_duplicates_of_stream_that_ends_in_first_optimizer_step(world_size):
    rows = make_samples(19, length=6)
    options = {"collate": default_data_collator, "max_steps": 1, "gradient_accumulation_steps": 2}
    trainer = make_hf_trainer(Stream(rows), eval_strategy="epoch", **options)
    assert capture_warnings(trainer.train)[1] == []
    assert_logged(get_training_logs(trainer)[0], compute_expected_logs(rows))


def count_tokens(loader):
    meter = PerplexityMeter()
    for index, batch in enumerate(loader):
        with meter.watch(batch, loader, index):
            target = batch["input_ids"]
            F.cross_entropy(torch.zeros(*target.shape, 200).mT, target)
    return meter.compute()["tokens"]


@on_ranks(3, launcher="accelerate")
def test_length_grouped_sampler_duplicates_are_dropped(world_size):
    rows = [{"input_ids": ids} for ids in torch.arange(70).view(7, 10)]
    sampler = DistributedLengthGroupedSampler(2, rows, world_size, dist.get_rank())
    assert count_tokens(DataLoader(rows, 2, sampler=sampler)) == 70


@on_ranks(3, launcher="accelerate")
def test_duplicates_that_pack_several_documents_are_dropped(world_size):
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    collator = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    for sample_count in (2, 10, 13):
        samples = torch.arange(1, 12 * sample_count + 1).view(-1, 12).tolist()
        rows = [{"input_ids": ids, "seq_lengths": [3, 4, 5]} for ids in samples]
        loader = prepare_data_loader(DataLoader(rows, 3, collate_fn=collator), torch.device("cpu"))
        assert count_tokens(loader) == 12 * sample_count
