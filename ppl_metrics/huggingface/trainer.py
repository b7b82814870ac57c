"""`PerplexityTrainer`, a `transformers.Trainer` that logs exact perplexity."""

import json
import logging
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, override

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput, default_compute_objective, has_length

from ppl_metrics.aggregation.results import Summary
from ppl_metrics.aggregation.sequence_file import find_directory_error, parse_sequences_dir
from ppl_metrics.aggregation.totals import WorstSequence
from ppl_metrics.huggingface.columns import (
    COLUMN_OPTIONS,
    ColumnCollator,
    Loop,
    add_column_hint,
    check_packing,
    unpack_columns,
)
from ppl_metrics.huggingface.isolation import isolate_evaluation
from ppl_metrics.huggingface.log_keys import LogWriter, MetricSpec, find_metric_spec
from ppl_metrics.huggingface.overrides import has_user_code, is_library_code, wrap_method
from ppl_metrics.huggingface.pooling import PooledEvaluation
from ppl_metrics.meter import PerplexityMeter
from ppl_metrics.utilities import torch_internals
from ppl_metrics.utilities.checks import Stage
from ppl_metrics.utilities.exceptions import (
    POOLED_KEYS,
    Diagnostic,
    PerplexityWarning,
    ReportOnceFilter,
    UnsupportedStepError,
)
from ppl_metrics.utilities.metric_names import sanitize_key, sanitize_mlflow_key

logger = logging.getLogger(__name__)

STATE_KEY = "PerplexityTrainer"  # key in the `stateful_callbacks` of trainer_state.json


class PerplexityTrainer(Trainer):
    """A drop-in replacement for `transformers.Trainer`, and a mixin for its subclasses.

    Example::

        trainer = PerplexityTrainer(model, args, train_dataset=data, perplexity={"group_by": "source"})

        class Tuner(PerplexityTrainer, trl.SFTTrainer): ...

    It logs `ppl`, `ce` and `tokens_seen` with `loss`, and the meter's keys, such as `eval_ppl`, with `eval_loss`.

    Args:
        *args: Positional arguments of `transformers.Trainer`.
        perplexity: Options of `PerplexityMeter`, and `sequences_dir`. `group_by` and `sample_id` may name a column.
        **kwargs: Keyword arguments of `transformers.Trainer`.
    """

    def __init__(self, *args: Any, perplexity: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        options = dict(perplexity or {})
        self._sequences_dir = parse_sequences_dir(options.pop("sequences_dir", None))
        self._meter_options = options
        self._train_meter = PerplexityMeter(**options, stage="train", sync_on_compute=False)
        self._eval_summaries: dict[str, Summary] = {}  # by `metric_key_prefix`
        super().__init__(*args, **kwargs)
        torch_internals.require_attributes(
            "transformers", Trainer, "_get_dataloader", "_set_signature_columns_if_needed"
        )
        torch_internals.require_attributes("transformers", Trainer, "_maybe_log_save_evaluate", "_save_checkpoint")
        torch_internals.require_attributes("transformers", Trainer, "_load_best_model")
        if (
            self._sequences_dir
            and self.is_world_process_zero()
            and (error := find_directory_error(self._sequences_dir))
        ):
            raise ValueError(error)

        self._train_loader: object = None
        self._train_batch_idx = 0
        self._should_validate_step = False
        self._should_log_window = False
        self._report_filter = ReportOnceFilter()
        self._evaluation: _EvaluationState | None = None
        self._running_loops: set[Loop] = set()
        self._pooling: PooledEvaluation | None = None
        self._loaded_step: int | None = None  # of the checkpoint that `load_best_model_at_end` loaded
        self._log_writer = LogWriter(self._warn_about_collision)
        self.add_callback(_EventCallback(self._begin_training, self._begin_epoch, self._end_training))
        wrap_method(self, "training_step", self._trace_training_step)
        wrap_method(self, "prediction_step", self._trace_prediction_step)
        wrap_method(self, "evaluate", self._restore_returned_metrics)
        wrap_method(self, "predict", self._restore_returned_metrics)
        wrap_method(self.callback_handler, "on_log", self._restore_logged_metrics)
        self._set_greater_is_better(self._best_model_key.removeprefix("eval_"))

    def worst(self, prefix: str = "eval") -> list[WorstSequence]:
        """Return the worst sequences of the last evaluation with this key `prefix`, or of the epoch for "train"."""
        summary = self._train_meter.summary if prefix == "train" else self._eval_summaries.get(prefix)
        return [] if summary is None else summary.worst

    # Training

    def _begin_training(self) -> None:
        check_packing(self, self._get_extra_columns())
        meter = self._train_meter = self._create_meter("train")
        self._running_loops.add("train")
        self._loaded_step = None
        self._should_validate_step = self.state.global_step == 0
        states: Any = self.state.stateful_callbacks
        if STATE_KEY in states:
            meter.import_state(states[STATE_KEY])
            meter.flush_log_window()  # the Trainer also resets its running `loss`

    def _end_training(self) -> None:
        self._running_loops.discard("train")

    def _begin_epoch(self) -> None:
        self._train_batch_idx = 0
        if float(self.state.epoch or 0).is_integer():  # otherwise training resumed mid-epoch
            self._train_meter.start_epoch()

    def _trace_training_step(
        self, method: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        meter = self._train_meter
        self._log_writer.discard_values()
        if self._train_batch_idx == 0:
            self._train_loader = self._get_active_loader(self.callback_handler.train_dataloader)
        # The Trainer prefetches all batches of an optimizer step, so `end_of_dataloader` is set before the last one
        # runs. Without a length, the meter would take an earlier batch for the last and search it for duplicates.
        is_prefetched = getattr(self._train_loader, "end_of_dataloader", False) and not self.accelerator.sync_gradients
        is_withheld = is_prefetched and self._train_batch_idx and not has_length(self._train_loader)
        loader = None if is_withheld else self._train_loader

        batch = unpack_columns(inputs)
        with meter.watch(
            batch, loader, self._train_batch_idx, global_step=self.state.global_step, model=self.model
        ) as step:
            loss = step.outputs = method(model, inputs, *args, **kwargs)
        self._train_batch_idx += 1

        if self._should_validate_step:
            self._should_validate_step = False
            self._validate_first_step()
        self._raise_or_warn(meter, "ppl", is_strict=False)
        return loss

    def _validate_first_step(self) -> None:
        """Raise if the run would log no metrics, or could not select the best model."""
        if self.args.eval_strategy != "no":
            self._validate_best_model_metric()
            return
        summary = self._train_meter.sync_ranks()
        if summary.failure is not None and not summary.has_only_skipped_batches:
            raise add_column_hint(self, summary.failure).to_error("PerplexityTrainer", "ppl", "`training_step`")

    @override
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Sync here because, unlike `log`, this method runs on every rank with the same `control`."""
        control = self.control
        if control.should_log or control.should_save or control.should_evaluate:
            self._train_meter.sync_ranks()
            self._raise_or_warn(self._train_meter, "ppl", is_strict=False)
        self._should_log_window = control.should_log
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._should_log_window = False

    @override
    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        states: Any = self.state.stateful_callbacks
        states[STATE_KEY] = json.dumps(self._train_meter.export_state())
        super()._save_checkpoint(*args, **kwargs)

    @override
    def _load_best_model(self) -> None:
        super()._load_best_model()
        step = str(self.state.best_model_checkpoint).rpartition("-")[2]
        self._loaded_step = int(step) if step.isdigit() else self.state.best_global_step

    @override
    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        meter = self._train_meter
        if self._should_log_window and "loss" in logs and meter.summary.tokens_seen:
            summary = meter.summary
            metrics = {key.replace("_step", "", 1): value for key, value in meter.flush_log_window().items()}
            metrics = summary.add_window_user_metrics(metrics)
            self._add_metrics(logs, metrics | {"tokens_seen": meter.summary.tokens_seen}, prefix="")
        super().log(logs, *args, **kwargs)
        self._log_writer.restore_overwritten(logs)

    # Evaluation

    @override
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Evaluate as the base class does. A dict of datasets also gives the pooled metrics, such as `eval_ppl`."""
        # The arguments are passed on unchanged, because a base class may have a signature of its own.
        arguments = dict(zip(("eval_dataset", "ignore_keys", "metric_key_prefix"), args, strict=False)) | kwargs
        datasets = self.eval_dataset if arguments.get("eval_dataset") is None else arguments["eval_dataset"]
        outer_pooling = self._pooling
        if isinstance(datasets, dict):
            self._pooling = PooledEvaluation(arguments.get("metric_key_prefix", "eval"), list(datasets))
        try:
            return super().evaluate(*args, **kwargs)
        finally:
            self._pooling = outer_pooling

    @override
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        prefix = metric_key_prefix
        meter = self._create_meter("val")
        # Raise in a standalone evaluation, whose only result is the metrics. `predict` must return its predictions.
        is_strict = description == "Evaluation" and not self.is_in_train
        self._evaluation = _EvaluationState(meter, prefix, dataloader, is_strict)
        self._running_loops.add("eval")
        try:
            output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, prefix)
        finally:
            self._evaluation = None
            self._running_loops.discard("eval")

        summary = meter.sync_ranks()
        self._raise_or_warn(meter, f"{prefix}_ppl", is_strict)
        self._publish_summary(summary, prefix, output.metrics)
        # The pooled metrics join the last dataset's, so that loggers and `EarlyStoppingCallback` receive them.
        if self._pooling is not None and (pooled := self._pooling.add_summary(prefix, summary)) is not None:
            self._publish_summary(pooled, self._pooling.prefix, output.metrics)
            if (diagnostic := pooled.epoch.diagnostics.get(POOLED_KEYS)) is not None:
                message = "The datasets have losses over different numbers of classes."
                self._warn_once(diagnostic._replace(message=message), f"{self._pooling.prefix}_ppl", "`evaluate`")
        if self._sequences_dir is not None and summary.batch_count and self.is_world_process_zero():
            try:
                summary.write_to_directory(self._sequences_dir, name=prefix, stage=prefix, step=self._model_step)
            except OSError as error:
                logger.debug("Failed to write the sequence file.", exc_info=True)
                message = f"PerplexityTrainer: No file was written to `sequences_dir` ({error})."
                warnings.warn(message, PerplexityWarning, stacklevel=1)
        return output

    @property
    def _model_step(self) -> int:
        """The training step of the model's current weights."""
        return self.state.global_step if self._loaded_step is None else self._loaded_step

    def _publish_summary(self, summary: Summary, prefix: str, logs: dict[str, float] | None) -> None:
        self._eval_summaries[prefix] = summary
        if logs is not None and not summary.has_only_skipped_batches:
            self._add_metrics(logs, summary.compute_metrics(), prefix=f"{prefix}_")

    def _trace_prediction_step(
        self, method: Callable[..., tuple[Any, ...]], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        batch = unpack_columns(inputs)
        evaluation = self._evaluation
        if evaluation is None:
            return method(model, inputs, *args, **kwargs)

        if evaluation.batch_idx == 0:
            evaluation.loader = self._get_active_loader(evaluation.loader)
        meter = evaluation.meter
        with meter.watch(
            batch, evaluation.loader, evaluation.batch_idx, global_step=self._model_step, model=self.model
        ) as step:
            results = method(model, inputs, *args, **kwargs)
            step.outputs = results[0]
        evaluation.batch_idx += 1
        if evaluation.is_strict is not None:
            self._raise_or_warn(meter, f"{evaluation.prefix}_ppl", evaluation.is_strict)
        return results

    # Model selection

    @property
    def _best_model_key(self) -> str:
        return "eval_" + (self.args.metric_for_best_model or "").removeprefix("eval_")

    def _set_greater_is_better(self, metric_name: str) -> None:
        """Override the default of transformers, which maximizes every metric whose name does not end in "loss"."""
        spec = find_metric_spec(metric_name, self._train_meter.options)
        if spec is not None and spec.is_lower_better:
            self.args.greater_is_better = False

    def _validate_best_model_metric(self) -> None:
        """Raise if `metric_for_best_model` names one of the meter's metrics that evaluation cannot compute."""
        key = self._best_model_key
        names: list[Any] = list(self.eval_dataset) if isinstance(self.eval_dataset, dict) else [None]
        candidates = [("eval_", names), *((f"eval_{name}_", [name]) for name in names if name is not None)]
        for prefix, dataset_names in candidates:
            spec = find_metric_spec(key.removeprefix(prefix), self._train_meter.options)
            if spec is not None and (reason := self._find_evaluation_failure(spec, dataset_names)):
                raise UnsupportedStepError(
                    f"PerplexityTrainer cannot compute `{key}`, which `metric_for_best_model` names, so the run could "
                    f"not select the best model. {reason}"
                )

    def _find_evaluation_failure(self, spec: MetricSpec, dataset_names: list[str | None]) -> str | None:
        """Return the reason why evaluation cannot compute a metric, or None. Every rank must call it."""
        if spec.missing_options:
            hooks = [self.compute_metrics, *self.callback_handler.callbacks]
            if has_user_code(self, ["evaluate", "evaluation_loop", "log"], hooks):
                return None  # which may provide the key
            return f"It requires the option `{spec.missing_options[0]}`. Add that to `perplexity`."

        # A library's evaluation shares the code of its training step, so it needs no test if that step is supported.
        is_training_supported = spec.find_failure(self._train_meter.sync_ranks()) is None
        if is_training_supported and not has_user_code(
            self, ["compute_loss", "training_step", "prediction_step"], [self.compute_loss_func]
        ):
            return None
        summaries = [self._evaluate_first_batch(name) for name in dataset_names]
        # A dataset without labels is not pooled.
        for summary in [item for item in summaries if not item.has_only_skipped_batches] or summaries:
            if (failure := spec.find_failure(summary)) is not None:
                message = add_column_hint(self, failure).message
                return f"The first evaluation batch gave no value in `prediction_step`. {message}"
        return None

    def _evaluate_first_batch(self, dataset_name: str | None) -> Summary:
        """Trace `prediction_step` on one batch of an evaluation dataset, without logging or calling callbacks."""
        meter = self._create_meter("val")
        model: Any = self.model
        with isolate_evaluation(self, model):
            self._running_loops.add("eval")
            try:
                loader = self.get_eval_dataloader(dataset_name)
                self._evaluation = _EvaluationState(meter, "eval", loader, is_strict=None)
                self.prediction_step(model, next(iter(loader)), True, ignore_keys=None)
            except Exception:  # an override may depend on state that only `evaluate` sets
                logger.debug("Failed to run `prediction_step` outside `evaluate`.", exc_info=True)
        return meter.sync_ranks()

    @override
    def hyperparameter_search(
        self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Exclude this class's metrics from the default objective, which is the sum of all metrics."""

        def compute_default_objective(metrics: dict[str, float]) -> float:
            added_keys = self._log_writer.added_keys
            return default_compute_objective({key: metrics[key] for key in metrics if key not in added_keys})

        return super().hyperparameter_search(hp_space, compute_objective or compute_default_objective, *args, **kwargs)

    # Helpers for training and evaluation

    def _get_active_loader(self, loader: object) -> object:
        """Return accelerate's active dataloader, which `loader` may wrap and which a resumed epoch replaces."""
        active = self.accelerator.gradient_state.active_dataloader
        if active is not None and active.dataset is getattr(loader, "dataset", None):
            return active
        return loader

    def _create_meter(self, stage: Stage) -> PerplexityMeter:
        options = dict(self._meter_options)
        if stage != "train" and self._sequences_dir is not None:
            options["keep_sequences"] = True
        return PerplexityMeter(**options, stage=stage, sync_on_compute=self.args.world_size > 1)

    def _raise_or_warn(self, meter: PerplexityMeter, key: str, is_strict: bool) -> None:
        step_name = "`training_step`" if meter.stage == "train" else "`prediction_step`"
        for diagnostic in meter.pop_new_diagnostics():
            if diagnostic.is_error and is_strict:
                raise add_column_hint(self, diagnostic).to_error("PerplexityTrainer", key, step_name)
            self._warn_once(add_column_hint(self, diagnostic), key, step_name)

    def _warn_once(self, diagnostic: Diagnostic, key: str, step_name: str) -> None:
        if self._report_filter.mark_if_new(key, diagnostic.code) and self.is_world_process_zero():
            message = diagnostic.format_warning(key, step_name)
            warnings.warn(f"PerplexityTrainer: {message}", PerplexityWarning, stacklevel=1)

    # Log keys

    def _add_metrics(self, logs: dict[str, float], metrics: dict[str, float], prefix: str) -> None:
        has_mlflow = any("MLflow" in type(callback).__name__ for callback in self.callback_handler.callbacks)
        values = {}
        for name, value in metrics.items():
            key = prefix + (sanitize_mlflow_key(name) if has_mlflow else sanitize_key(name))
            values[key] = value
            if self._best_model_key == f"{key}_exact" or (self._best_model_key == key and key not in logs):
                self._set_greater_is_better(name)
        self._log_writer.add_metrics(logs, values)

    def _restore_logged_metrics(self, on_log: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run after every override of `log`, and before the callbacks that write to the loggers."""
        logs = kwargs["logs"] if "logs" in kwargs else args[3]
        self._log_writer.restore_overwritten(logs)
        for entry in self.state.log_history[-1:]:
            if logs.keys() <= entry.keys() | {f"{key}_exact" for key in entry}:  # it is the copy that `log` made
                self._log_writer.restore_overwritten(entry)
        return on_log(*args, **kwargs)

    def _restore_returned_metrics(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._pooling is None:
            self._log_writer.discard_values()
        result = method(*args, **kwargs)
        metrics = getattr(result, "metrics", result)
        if isinstance(metrics, MutableMapping):
            self._log_writer.restore_overwritten(metrics)
        return result

    def _warn_about_collision(self, key: str) -> None:
        if self.is_world_process_zero():
            message = f"Other code logs `{key}` too, so the exact value is logged as `{key}_exact`."
            warnings.warn(f"PerplexityTrainer: {message}", PerplexityWarning, stacklevel=1)

    # Dataset columns

    def _get_extra_columns(self) -> dict[str, str]:
        """Return the columns that the options name and that the model does not take, by option."""
        sources = {option: self._meter_options.get(option) for option in COLUMN_OPTIONS}
        self._set_signature_columns_if_needed()
        model_columns: Any = self._signature_columns
        return {option: key for option, key in sources.items() if isinstance(key, str) and key not in model_columns}

    @override
    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Keep the dataset columns that the meter needs, and pass them around the collator."""
        columns = list(self._get_extra_columns().values())
        if not columns:
            return super()._get_dataloader(*args, **kwargs)

        collator = self.data_collator
        model_columns: Any = self._signature_columns
        # A custom collator or `compute_loss` may depend on a column that it would receive from a plain Trainer.
        has_custom_loss = not is_library_code(self.compute_loss)
        has_custom_code = has_custom_loss or not is_library_code(collator)
        self.data_collator = ColumnCollator(
            data_collator=collator,
            columns=columns,
            collate_preserves_order=is_library_code(collator),
            hides_from_collator=self.args.remove_unused_columns or not has_custom_code,
            keeps_returned_column=has_custom_loss,
            loop="train" if kwargs.get("is_training") else "eval",
            running_loops=self._running_loops,
        )
        self._signature_columns = model_columns + columns
        try:
            return super()._get_dataloader(*args, **kwargs)
        finally:
            self.data_collator = collator
            self._signature_columns = model_columns


@dataclass
class _EvaluationState:
    """The state of the running evaluation loop."""

    meter: PerplexityMeter
    prefix: str
    loader: object
    is_strict: bool | None  # whether to raise or to warn about an unsupported step; None for neither
    batch_idx: int = 0


@dataclass(eq=False, repr=False)
class _EventCallback(TrainerCallback):
    """Forwards the events for which the Trainer has a callback hook but no method to override."""

    begin_training: Callable[[], None]
    begin_epoch: Callable[[], None]
    end_training: Callable[[], None]

    @override
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.begin_training()

    @override
    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.begin_epoch()

    @override
    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.end_training()
