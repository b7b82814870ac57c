"""Accelerate's prepared loaders and `PerplexityTrainer` in multi-process launches."""

import itertools

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import skip_first_batches
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from ppl_metrics import PerplexityMeter, UnsupportedStepError
from ppl_metrics.huggingface import PerplexityTrainer
from tests.support.helpers import capture_warnings
from tests.support.hf_models import (
    SizedStream,
    Stream,
    compute_expected_logs,
    get_training_logs,
    make_hf_trainer,
    make_samples,
)
from tests.support.launching import on_ranks
from tests.support.models import Bigram, assert_logged, compute_expected_metrics, compute_mean_loss, make_tokens


def evaluate_loader(loader, prefetch=False):
    meter, model = PerplexityMeter(), Bigram()
    for index, batch in enumerate(list(loader) if prefetch else loader):
        with torch.no_grad(), meter.watch(batch, loader, index):
            compute_mean_loss(model, *batch)
    return {f"val_{key}": value for key, value in meter.compute().items()}


def make_prepared_loader(data, dataset_class=list, batch_size=6, collate_fn=None, drop_last=False, **options):
    loader = DataLoader(
        dataset_class(list(zip(*data, strict=True))), batch_size, collate_fn=collate_fn, drop_last=drop_last
    )
    return prepare_data_loader(loader, torch.device("cpu"), put_on_device=True, **options)


def make_distinct_tokens(sample_count):
    return torch.randint(11, (2, sample_count, 9), generator=torch.Generator().manual_seed(sample_count)).unbind()


@on_ranks(3, launcher="accelerate")
def test_prepared_loader_duplicates_are_dropped(world_size):
    option_sets = [{}, {"even_batches": False}, {"dispatch_batches": True}, {"dataset_class": SizedStream}]
    option_sets += [{"dataset_class": SizedStream, "dispatch_batches": False}]
    for options, split_batches, sample_count in itertools.product(option_sets, (False, True), (4, 7, 12, 13, 23, 36)):
        data = make_tokens(sample_count)
        metrics, messages = capture_warnings(
            evaluate_loader, make_prepared_loader(data, split_batches=split_batches, **options)
        )
        assert_logged(metrics, compute_expected_metrics("val", *data))
        assert not messages


@on_ranks(3, launcher="accelerate")
def test_stream_and_custom_collate_duplicates_are_identified_by_token_ids(world_size):
    def collate_reversed(samples):
        return torch.utils.data.default_collate(samples[::-1])

    for options, sample_count in itertools.product(
        ({"dataset_class": Stream}, {"collate_fn": collate_reversed}), (7, 19, 23, 37)
    ):
        data = make_distinct_tokens(sample_count)
        metrics, messages = capture_warnings(evaluate_loader, make_prepared_loader(data, **options))
        assert_logged(metrics, compute_expected_metrics("val", *data))
        assert not messages


@on_ranks(3, launcher="accelerate")
def test_prefetching_loop_counts_every_sample(world_size):
    data = make_distinct_tokens(35)
    for dataset_class in (Stream, SizedStream):
        assert_logged(
            capture_warnings(evaluate_loader, make_prepared_loader(data, dataset_class), prefetch=True)[0],
            compute_expected_metrics("val", *data),
        )


@on_ranks(3, launcher="accelerate")
def test_prepared_loader_with_dropped_and_skipped_batches(world_size):
    data = make_tokens(41)
    for options, skipped_count in (({}, 6 * world_size), ({"dispatch_batches": True}, 6)):
        assert_logged(
            evaluate_loader(skip_first_batches(make_prepared_loader(data, **options), 1)),
            compute_expected_metrics("val", *(tensor[skipped_count:] for tensor in data)),
        )
    assert_logged(
        evaluate_loader(make_prepared_loader(data, drop_last=True)),
        compute_expected_metrics("val", *(tensor[:36] for tensor in data)),
    )


@on_ranks(3, launcher="accelerate")
def test_stream_with_unknown_duplicate_count_is_rejected(world_size):
    with pytest.raises(UnsupportedStepError, match="does not report its sample count"):
        evaluate_loader(make_prepared_loader(make_tokens(13), Stream, dispatch_batches=False))


@on_ranks(3, launcher="accelerate")
def test_trainer_matches_reference(world_size):
    ragged, fixed_length = make_samples(13), make_samples(13, length=6)
    default_collation = {"collate": hf.default_data_collator}
    for rows, dataset_class, options in (
        (ragged, list, {}),
        (
            ragged,
            list,
            {"per_device_eval_batch_size": 3, "gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1},
        ),
        (ragged, list, {"collate": hf.DataCollatorWithFlattening()}),
        (fixed_length, SizedStream, default_collation),
        (
            make_samples(16 * world_size - 3, 6),
            Stream,
            default_collation | {"max_steps": 2, "gradient_accumulation_steps": 2},
        ),
    ):
        trainer = make_hf_trainer(dataset_class(rows), {"group_by": "source"}, eval_strategy="epoch", **options)
        assert capture_warnings(trainer.train)[1] == []
        assert_logged(get_training_logs(trainer)[0], compute_expected_logs(rows))
        assert_logged(
            trainer.evaluate(),
            compute_expected_logs(rows, "eval_"),
            compute_expected_logs(rows[1::3], "eval_", "/code"),
        )


@on_ranks(3, launcher="accelerate")
def test_trainer_ignores_loader_iterated_by_callback(world_size):
    class EvalLoaderPeekCallback(hf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            next(iter(trainer.get_eval_dataloader()))

    rows = make_samples(45)
    trainer = make_hf_trainer(
        rows, trainer_options={"eval_dataset": make_samples(7), "callbacks": [EvalLoaderPeekCallback]}
    )
    trainer.train()
    assert_logged(get_training_logs(trainer)[0], compute_expected_logs(rows))


@on_ranks(3, launcher="accelerate")
def test_trainer_drops_duplicates_of_wrapped_loader(world_size):
    class LoaderWrapper(SizedStream):
        dataset = property(lambda self: self.rows.dataset)

    class LoaderWrappingTrainer(PerplexityTrainer):
        def get_eval_dataloader(self, eval_dataset=None):
            return LoaderWrapper(super().get_eval_dataloader(eval_dataset))

    rows = make_samples(13)
    assert_logged(
        make_hf_trainer(rows, trainer_class=LoaderWrappingTrainer).evaluate(), compute_expected_logs(rows, "eval_")
    )


@on_ranks(3, launcher="accelerate")
def test_trainer_resume_restores_token_count_of_all_ranks(world_size):
    rows = make_samples(29, length=6)
    options = {"collate": hf.default_data_collator, "save_strategy": "steps", "save_steps": 1}
    make_hf_trainer(rows, **options).train()
    dist.barrier()
    trainer = make_hf_trainer(rows, **options, output_dir="resumed")
    trainer.train(resume_from_checkpoint="out/checkpoint-1")
    assert get_training_logs(trainer)[-1]["tokens_seen"] == compute_expected_logs(rows)["tokens_seen"]


@on_ranks(3, launcher="accelerate")
def test_trainer_validates_and_pools_best_model_metric(world_size):
    class CustomLossTrainer(PerplexityTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    rows = make_samples(17)
    trainer = make_hf_trainer(
        rows,
        trainer_class=CustomLossTrainer,
        trainer_options={"eval_dataset": {"wiki": rows[:2], "code": rows[2:]}},
        eval_strategy="epoch",
        metric_for_best_model="ppl",
    )
    assert capture_warnings(trainer.train)[1] == []
    assert_logged(get_training_logs(trainer)[0], compute_expected_logs(rows))
    assert_logged(trainer.state.log_history[2], compute_expected_logs(rows, "eval_"))
