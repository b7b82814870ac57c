"""Schedule the tracing, syncing and logging of one `fit`, `validate` or `test` call.

A method that syncs ranks does so first, so that an exception cannot make one rank skip the collective.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from pytorch_lightning import Trainer

from ppl_metrics.aggregation.results import Summary
from ppl_metrics.aggregation.sequence_file import find_directory_error
from ppl_metrics.data.batch import LoaderCollection
from ppl_metrics.lightning import internals
from ppl_metrics.lightning.config import STEP_NAMES, CallbackConfig
from ppl_metrics.lightning.internals import PatchRegistry
from ppl_metrics.lightning.monitors import MonitorValidator
from ppl_metrics.lightning.reporter import Reporter, find_loggers
from ppl_metrics.lightning.state import TrainingState
from ppl_metrics.lightning.tensorboard import TensorBoardWriter
from ppl_metrics.meter import PerplexityMeter
from ppl_metrics.utilities.checks import Stage
from ppl_metrics.utilities.exceptions import BATCH


class RunCoordinator:
    """Coordinates one callback. `all_configs` has the configuration of every PerplexityCallback of the Trainer."""

    def __init__(
        self, trainer: Trainer, config: CallbackConfig, all_configs: list[CallbackConfig], training: TrainingState
    ) -> None:
        internals.check_private_api(trainer, find_loggers(trainer, "TensorBoardLogger"))
        if trainer.world_size > 1 and not dist.is_initialized():
            raise RuntimeError("PerplexityCallback requires torch.distributed to sync ranks, so XLA is unsupported.")
        directory_error = None
        if config.sequences_dir is not None and trainer.state.fn != "predict":
            directory_error = find_directory_error(config.sequences_dir) if trainer.is_global_zero else None
            if trainer.state.fn != "fit" and (directory_error := trainer.strategy.broadcast(directory_error)):
                raise ValueError(directory_error)
        self.trainer = trainer
        self.training = training
        self.is_fit = trainer.state.fn == "fit"
        self._config = config
        # Constant during a run, and too slow to read through the Trainer's properties at every step.
        self._strategy = trainer.strategy
        self._module = trainer.lightning_module
        self._is_distributed = trainer.world_size > 1
        if self.is_fit:
            training.meter.sync_on_compute = self._is_distributed  # the meter may predate this Trainer
        self._evaluation_meters = {stage: config.create_meter(stage, self._is_distributed) for stage in ("val", "test")}
        self._patches = PatchRegistry()
        self._reporter = Reporter(trainer, config, self._patches)
        if directory_error:  # the directory may become writable, and training does not depend on it
            self._reporter.warn_once("val", "sequences_dir", f"No sequence file can be written. {directory_error}")
        self._tensorboard = TensorBoardWriter(trainer, config, all_configs, self._reporter, self._patches)
        self.monitors = MonitorValidator(trainer, config, all_configs, self._reporter)
        self._loaders: dict[Stage, LoaderCollection] = {}

        self._should_validate_step = self.is_fit  # until the first training step has been processed
        self._rejected_stages: set[Stage] = set()  # stages whose first steps were rejected
        self._logged_stages: set[Stage] = set()
        self._has_trained = False
        self._resumed_at = 0  # the batch index at which the current epoch resumed
        self._global_step = 0  # at the start of the current training batch
        self.evaluation_stage: Stage = "test" if trainer.state.fn == "test" else "val"
        self._evaluation_step = 0  # the global step of the current evaluation
        self._tokens_logged_at = -1  # the logger step of the last `train_tokens_seen`
        self._is_partial_validation = False  # the run resumed in the middle of this validation

        # `validate(ckpt_path=...)` does not restore the step, and calls no callback for a weights-only checkpoint.
        self._checkpoint_step: int | None = None
        if config.sequences_dir is not None and not self.is_fit:
            self._patches.add(trainer.lightning_module, "on_load_checkpoint", self._record_checkpoint_step)

    def _record_checkpoint_step(self, hook: Callable[[Any], None], checkpoint: dict[str, Any]) -> None:
        self._checkpoint_step = checkpoint.get("global_step")
        hook(checkpoint)

    def get_meter(self, stage: Stage) -> PerplexityMeter:
        return self.training.meter if stage == "train" else self._evaluation_meters[stage]

    def close(self) -> None:
        self._patches.remove_all()
        self._tensorboard.close()

    # Steps

    def _trace_next_step(self, stage: Stage, batch: object, batch_idx: int, loader_idx: int | None) -> None:
        wrapper = functools.partial(self._run_step, stage, batch, batch_idx, loader_idx)
        self._patches.add(self._strategy, STEP_NAMES[stage], wrapper)

    def _run_step(
        self,
        stage: Stage,
        batch: object,
        batch_idx: int | None,
        loader_idx: int | None,
        method: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        module = self._module
        meter = self.get_meter(stage)
        fetcher = internals.DataFetcherView.find_in(args)
        with meter.watch(
            batch=None if fetcher else batch,
            loader=self._loaders[stage],
            batch_idx=None if fetcher else batch_idx,
            loader_idx=loader_idx,
            global_step=self._global_step if stage == "train" else self._evaluation_step,
            model=module,
            is_traced_step=self._config.watch,
        ) as step:
            step.outputs = method(*args, **kwargs)
            step.is_skipped = stage == "train" and step.outputs is None and module.automatic_optimization
            if fetcher:
                step.batch, step.batch_idx = fetcher.get_fetched_batch()
                step.loader_idx = None if loader_idx is None else fetcher.loader_idx
            if self._config.extract is not None:
                step.extract = functools.partial(self._call_extract, stage, fetcher.last_batch if fetcher else batch)
        self._finish_step(stage, meter)
        return step.outputs

    def _set_loaders(self, stage: Stage, nested: object, resume_batch_idx: int = 0) -> None:
        if stage not in self._loaders or self._loaders[stage].nested is not nested:
            self._loaders[stage] = LoaderCollection(nested)
        self._loaders[stage].resume_batch_idx = resume_batch_idx

    def _call_extract(self, stage: Stage, batch: object, outputs: Any) -> object:
        """Call `extract` with `outputs` in the form that Lightning passes to a callback."""
        assert self._config.extract is not None
        if stage == "train":
            if not isinstance(outputs, Mapping):
                outputs = {} if outputs is None else {"loss": outputs}
            outputs = dict(outputs)
            if self.trainer.lightning_module.automatic_optimization:
                outputs["loss"] = outputs["loss"].detach() / self.trainer.accumulate_grad_batches
        return self._config.extract(outputs, batch)

    def _finish_step(self, stage: Stage, meter: PerplexityMeter) -> None:
        if stage == "train":
            self.training.has_unsynced_steps = True
            if self._should_validate_step:
                self.monitors.record_logged_keys("train")
                self._validate_first_step()
        if stage not in self._reporter.described_stages:
            self._reporter.log_loss_source(stage, meter.loss_source)
        # In `fit`, only the end of a validation shows whether a rejected batch drops the whole stage. The sanity
        # check is traced only for `_validate_first_step`.
        is_undecided = self.is_fit and stage == "val" and stage not in self._logged_stages
        if not is_undecided and (diagnostics := meter.pop_new_diagnostics()):
            self._reporter.raise_or_warn(stage, diagnostics)

    def _validate_first_step(self) -> None:
        """Raise or warn about unsupported steps, after the sanity check and the first non-skipped training step.

        `fit` raises no later. Every rank calls this in the same batch, and makes the same decision.
        """
        stages = [stage for stage in STEP_NAMES if stage != "test" and stage in self._config.stages]
        summaries: dict[Stage, Summary] = {stage: self.get_meter(stage).sync_ranks() for stage in stages}
        failures = {stage: summary.failure for stage, summary in summaries.items() if summary.failure is not None}
        was_skipped = "train" in failures and summaries["train"].has_only_skipped_batches
        if was_skipped:
            del failures["train"]
        has_teacher = PerplexityMeter.has_teacher(self.trainer.lightning_module)
        if "val" in failures and self.trainer.strategy.reduce_boolean_decision(has_teacher, all=False):
            del failures["val"], summaries["val"]  # the sanity check ran before the teacher could be detected
        self._should_validate_step = was_skipped and self.trainer.world_size == 1

        active_stages = {"train", "val"} if self.trainer.enable_validation else {"train"}
        has_every_stage_failed = active_stages <= failures.keys()
        if failures and (self._config.explicit_stages is not None or has_every_stage_failed):
            raise self._reporter.to_error(*next(iter(failures.items())))
        self.monitors.validate(summaries)
        for stage, failure in failures.items():
            if failure.invalidates == BATCH:
                self._rejected_stages.add(stage)
            self._reporter.raise_or_warn(stage, [failure], is_stage_dropped=True)

    def _sync_ranks(self, *stages: Stage) -> None:
        enabled_stages = [stage for stage in stages if stage in self._config.stages]
        for stage in enabled_stages:
            self.get_meter(stage).sync_ranks()
        if "train" in stages:
            self.training.has_unsynced_steps = False
        for stage in enabled_stages:
            meter = self.get_meter(stage)
            self._reporter.log_loss_source(stage, meter.loss_source)
            is_stage_dropped = not meter.summary.batch_count and stage not in self._logged_stages
            self._reporter.raise_or_warn(stage, meter.pop_new_diagnostics(), is_stage_dropped)

    def _should_log(self, stage: Stage) -> bool:
        """Return whether `stage` is logged, which is permanent. A rejected stage needs a majority of valid batches."""
        summary = self.get_meter(stage).summary
        is_mostly_accepted = summary.batch_count > summary.rejected_batch_count
        if is_mostly_accepted or (summary.batch_count and stage not in self._rejected_stages):
            self._logged_stages.add(stage)
        return stage in self._logged_stages

    def _compute_epoch_metrics(self, stage: Stage) -> dict[str, float]:
        summary = self.get_meter(stage).summary
        if not summary.epoch.overall.tokens:
            key = self._config.format_key(stage)
            self._reporter.warn_once(stage, "empty", f"`{key}` is NaN, because no token was scored.")
        return summary.compute_metrics()

    # Training

    def begin_training(self) -> None:
        self._reporter.bind_metric_dicts()
        # A resumed run may read a monitored metric before its first validation.
        self._reporter.restore_metrics(self.training.latest_metrics)
        self.monitors.validate(summaries={})

    def begin_training_batch(self, batch: object, batch_idx: int) -> None:
        self._global_step = self.trainer.global_step
        self._should_validate_step = self._should_validate_step and self._global_step == 0
        if self._should_validate_step and "train" not in self._config.stages:
            self._validate_first_step()

        # The epoch hooks cannot mark the start of an epoch, because a resume may skip either of them.
        batches_started = self.trainer.fit_loop.epoch_loop.batch_progress.current.ready
        if batches_started == 1 or batches_started < self.training.epoch_batches:
            self.log_epoch_completed_before_resume()
            self.training.meter.start_epoch()
            self._resumed_at = 0
        elif not self._has_trained:
            self._resumed_at = batch_idx
        self._has_trained = True
        self.training.epoch = self.trainer.current_epoch
        self.training.epoch_batches = batches_started
        if "train" in self._config.stages:
            self._set_loaders("train", self.trainer.train_dataloader, self._resumed_at)
            self._trace_next_step("train", batch, batch_idx, None)

    def end_training_batch(self) -> None:
        self._patches.remove(self._strategy, "training_step")
        step = internals.get_logger_step(self.trainer)
        self.training.epoch_due_at = step
        if "train" in self._config.stages and self._is_logging_step(step):
            self._sync_ranks("train")
            with self._reporter.suppress_errors("log the step metrics"):
                self._log_window(step)
        if self._is_distributed:
            self.sync_if_dataloaders_empty("val")

    def _is_logging_step(self, step: int) -> bool:
        """Apply Lightning's logging condition, but ignore `should_stop`, which may differ between ranks."""
        trainer: Any = self.trainer
        interval = 1 if trainer.fast_dev_run else trainer.log_every_n_steps
        if interval <= 0 or (step + 1) % interval != 0:
            return False
        is_accumulating = trainer.global_step == self._global_step and self._module.automatic_optimization
        return not is_accumulating

    def _log_window(self, step: int) -> None:
        summary = self.training.meter.summary
        metrics = self.training.meter.flush_log_window()
        if self._should_log("train"):
            self._tokens_logged_at = step
            self._reporter.log_window_metrics(self._get_tokens_seen() | metrics, step)
            self._reporter.set_progress_bar("train", "ppl", summary.perplexity)
            self._tensorboard.write_window(summary, step)

    def end_epoch(self) -> None:
        self._sync_ranks("train")
        step = self._pop_epoch_step()
        if step is None:
            return
        with self._reporter.suppress_errors("log the epoch metrics"):
            metrics = self._compute_epoch_metrics("train")
            self._reporter.set_callback_metrics("train", self._get_tokens_seen())
            if step != self._tokens_logged_at:
                metrics |= self._get_tokens_seen()
            self._reporter.log_epoch("train", metrics, train_metrics={})
            self._tensorboard.write_epoch("train", self.training.meter.summary, step)

    def log_epoch_completed_before_resume(self) -> None:
        """Log an epoch whose end hook Lightning skipped, which happens when resuming from its last batch."""
        step = self._pop_epoch_step()
        if step is not None and not self._has_trained:
            with self._reporter.suppress_errors("log the epoch metrics"):
                metrics = self._compute_epoch_metrics("train") | self._get_tokens_seen()
                self._reporter.log_epoch_completed_before_resume(metrics, step, self.training.epoch)

    def _pop_epoch_step(self) -> int | None:
        """Return and clear the logger step of the epoch to log. It is None if no batch ran, since totals are stale."""
        step = self.training.epoch_due_at
        self.training.epoch_due_at = None
        return step if self._should_log("train") else None

    def _get_tokens_seen(self) -> dict[str, float]:
        return {"tokens_seen": self.training.meter.summary.tokens_seen}

    # Validation and testing

    def begin_evaluation(self, stage: Stage) -> None:
        self._reporter.bind_metric_dicts()
        self.get_meter(stage).reset()
        self._evaluation_step = self.trainer.global_step
        if stage in self._config.stages:
            self._set_loaders(stage, internals.get_running_loaders(self.trainer))
        batches_started = self.trainer.fit_loop.epoch_loop.val_loop.batch_progress.current.ready
        self._is_partial_validation = self.is_fit and batches_started > 0

    def begin_evaluation_batch(self, batch: object, batch_idx: int, loader_idx: int | None) -> None:
        if self.evaluation_stage in self._config.stages:
            self._trace_next_step(self.evaluation_stage, batch, batch_idx, loader_idx)

    def end_evaluation(self, stage: Stage, use_loggers: bool = True) -> None:
        """Sync and log the metrics of `stage`. If `use_loggers` is False, update only `callback_metrics`."""
        if self.trainer.sanity_checking:
            return
        self._sync_ranks(*(["train", stage] if self.is_fit else [stage]))
        if stage in self._config.stages:
            with self._reporter.suppress_errors("log the evaluation metrics"):
                self._log_evaluation(stage, use_loggers)
        if self.is_fit and self._should_log("train"):
            with self._reporter.suppress_errors("update the training metrics"):
                self._reporter.replace_epoch_metrics("train", self.training.meter.summary.compute_metrics())

    def _log_evaluation(self, stage: Stage, use_loggers: bool) -> None:
        summary = self.get_meter(stage).summary
        if self._is_partial_validation:
            key = self._config.format_key(stage)
            message = f"`{key}` will not be logged for this validation, because the run resumed in the middle of it."
            self._reporter.warn_once(stage, "partial validation", message)
            if summary.batch_count and key not in self._reporter.latest_metrics:
                # A callback such as EarlyStopping raises if its monitored key is missing.
                self._reporter.set_callback_metrics(stage, summary.compute_metrics())
            return
        if not self._should_log(stage):
            self._reporter.raise_or_warn(stage, [summary.failure] if summary.failure else [], is_stage_dropped=True)
            return

        if use_loggers:
            step = internals.get_logger_step(self.trainer)
            train_metrics = {}
            if self.is_fit and self._should_log("train"):
                train_metrics = self._get_tokens_seen()
                self._tokens_logged_at = step
            self._reporter.log_epoch(stage, self._compute_epoch_metrics(stage), train_metrics)
            self._tensorboard.write_epoch(stage, summary, step)
        else:
            self._reporter.replace_epoch_metrics(stage, self._compute_epoch_metrics(stage))
        directory = self._config.sequences_dir
        if directory is not None and self.trainer.is_global_zero:
            step = self.trainer.global_step if self._checkpoint_step is None else self._checkpoint_step
            summary.write_to_directory(directory, self._config.prefix + stage, stage, step)

    def sync_if_dataloaders_empty(self, stage: Stage) -> None:
        """Join the other ranks' sync from a rank with empty dataloaders, where Lightning runs no evaluation hook."""
        if not self._is_distributed:
            return
        batch_counts = self.trainer.num_test_batches if stage == "test" else self.trainer.num_val_batches
        is_skipped = bool(batch_counts) and not any(batch_counts)
        if is_skipped and (not self.is_fit or internals.is_validation_next(self.trainer)):
            self.begin_evaluation(stage)
            self.end_evaluation(stage, use_loggers=False)
