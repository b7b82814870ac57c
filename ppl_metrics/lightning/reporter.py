"""Publish metrics to Lightning's `callback_metrics`, progress bar and loggers, and report each diagnostic once."""

import contextlib
import functools
import locale
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, override

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_info
from torch import Tensor
from torchmetrics import Metric

from ppl_metrics.aggregation.results import to_metric_tensor
from ppl_metrics.lightning import internals
from ppl_metrics.lightning.config import STEP_NAMES, CallbackConfig
from ppl_metrics.lightning.internals import PatchRegistry
from ppl_metrics.utilities.checks import Stage
from ppl_metrics.utilities.exceptions import NO_LOSS, NON_FINITE, Diagnostic, PerplexityWarning, ReportOnceFilter
from ppl_metrics.utilities.metric_names import sanitize_key, sanitize_mlflow_key

MetricValues = dict[str, float]  # by metric name, without prefix and stage

_EPOCH_END_HOOKS = {"train": "on_train_epoch_end", "val": "on_validation_epoch_end", "test": "on_test_epoch_end"}


class _ReducedMetric(Metric):
    """Wraps a value that is already reduced across ranks. Lightning would sync a plain tensor again, or warn."""

    def __init__(self, value: Tensor, owner: str) -> None:
        super().__init__(sync_on_compute=False)
        self.value = value
        self.owner = owner
        self.update()

    @override
    def update(self) -> None:
        """Do nothing. torchmetrics warns if `compute` is called before `update`."""

    @override
    def compute(self) -> Tensor:
        return self.value


class Reporter:
    """Reports the results of one `fit`, `validate` or `test` call. It never blocks on another rank."""

    def __init__(self, trainer: Trainer, config: CallbackConfig, patches: PatchRegistry) -> None:
        self._trainer = trainer
        self._config = config
        self._patches = patches
        self._is_fit = trainer.state.fn == "fit"
        self.latest_metrics: dict[str, float] = {}  # by full key
        self.names_by_key: dict[str, tuple[Stage, str]] = {}  # the stage and metric name of each key in use
        self.described_stages: set[Stage] = set()  # the stages whose loss source has been logged
        self._callback_metrics: dict[str, Tensor] = {}
        self._progress_bar: dict[str, float] = {}
        self._module_keys: set[str] = set()  # logged by the LightningModule
        self._epoch_keys: dict[Stage, set[str]] = {}  # the keys of each stage's previous epoch
        self._report_filter = ReportOnceFilter()

        slash_count = config.key_format.count("/")
        sanitize_for_mlflow = functools.partial(sanitize_mlflow_key, prefix=config.prefix, slash_count=slash_count)
        sanitize_for_csv = functools.partial(sanitize_key, encoding=locale.getpreferredencoding(False))
        for class_name, rename in (("MLFlowLogger", sanitize_for_mlflow), ("CSVLogger", sanitize_for_csv)):
            for logger in find_loggers(trainer, class_name):
                patches.add(logger, "log_metrics", functools.partial(self._log_renamed, rename), once=False)

    # Metrics

    def bind_metric_dicts(self) -> None:
        """Bind the Trainer's dicts at loop start. At loop end, accessing them computes the module's metrics early."""
        self._callback_metrics = self._trainer.callback_metrics
        self._progress_bar = self._trainer.progress_bar_metrics

    def restore_metrics(self, latest_metrics: dict[str, float]) -> None:
        self.latest_metrics = latest_metrics
        self._callback_metrics.update({key: to_metric_tensor(key, value) for key, value in latest_metrics.items()})

    def set_callback_metrics(self, stage: Stage, metrics: MetricValues) -> dict[str, str]:
        """Write `metrics` to `callback_metrics` but not to loggers, and return the full key of each name."""
        internals.remove_logged_values(self._trainer, owner=self._config.name)
        self._module_keys |= internals.get_logged_keys(self._trainer)
        full_keys = {name: self._get_full_key(stage, name) for name in metrics}
        for name, key in full_keys.items():
            self._callback_metrics[key] = to_metric_tensor(name, metrics[name])
            self.latest_metrics[key] = metrics[name]
        return full_keys

    def replace_epoch_metrics(self, stage: Stage, metrics: MetricValues) -> dict[str, str]:
        """Call `set_callback_metrics`, and remove stale keys that only the previous epoch had."""
        full_keys = self.set_callback_metrics(stage, metrics)
        for key in self._epoch_keys.get(stage, set()) - set(full_keys.values()):
            self.latest_metrics.pop(key, None)
            if key not in self._module_keys:
                self._callback_metrics.pop(key, None)
        self._epoch_keys[stage] = set(full_keys.values())
        return full_keys

    def set_progress_bar(self, stage: Stage, name: str, value: float | None) -> None:
        """Write to the progress bar directly, because `self.log` would update it only after its epoch-end refresh."""
        if value is not None and self._config.prog_bar:
            self._progress_bar[self._get_full_key(stage, name)] = value

    def log_epoch(self, stage: Stage, metrics: MetricValues, train_metrics: MetricValues) -> None:
        """Update `callback_metrics` now, and log after the module's epoch-end hook, which may log the same keys.

        `train_metrics` are logged in the same row, with the keys of the training stage.
        """

        def log_values() -> None:
            values = {key: metrics[name] for name, key in self.replace_epoch_metrics(stage, metrics).items()}
            self.set_progress_bar(stage, "ppl", metrics.get("ppl"))
            for key, value in (values | self._set_train_metrics(train_metrics)).items():
                metric = _ReducedMetric(to_metric_tensor(key, value), self._config.name)
                module = self._trainer.lightning_module
                module.log(key, metric, batch_size=1, add_dataloader_idx=False, metric_attribute=key)

        self.replace_epoch_metrics(stage, metrics)
        self.set_progress_bar(stage, "ppl", metrics.get("ppl"))
        if not self._trainer.barebones:  # barebones mode disables `self.log`
            self._run_after_module_hook(_EPOCH_END_HOOKS[stage], log_values)

    def log_window_metrics(self, metrics: MetricValues, step: int) -> None:
        """Log step metrics like `log_epoch`, but bypass `self.log`, which would repeat them at its next write."""

        def log_values() -> None:
            values = self._set_train_metrics(metrics)
            logged = self._trainer.logged_metrics if self._trainer.loggers else {}
            logged.update({key: self._callback_metrics[key] for key in values})
            logger_step = int(logged.get("step", step))  # the module may log a custom "step"
            self._log_to_loggers(values, logger_step, self._trainer.current_epoch)

        self.set_callback_metrics("train", metrics)
        self.set_progress_bar("train", "ppl_step", metrics.get("ppl_step"))
        self._run_after_module_hook("on_train_batch_end", log_values)

    def log_epoch_completed_before_resume(self, metrics: MetricValues, step: int, epoch: int | None) -> None:
        """Write directly to the loggers, because `self.log` is unavailable when a resume skips the epoch-end hook."""
        epoch = self._trainer.current_epoch if epoch is None else epoch
        self._log_to_loggers(self._set_train_metrics(metrics), step, epoch)

    def _set_train_metrics(self, metrics: MetricValues) -> dict[str, float]:
        return {key: metrics[name] for name, key in self.set_callback_metrics("train", metrics).items()}

    def _log_to_loggers(self, values: dict[str, float], step: int, epoch: int) -> None:
        for logger in self._trainer.loggers:
            with self.suppress_errors(f"log to {type(logger).__name__}"):
                logger.log_metrics({**values, "epoch": epoch}, step=step)

    def _run_after_module_hook(self, hook: str, log_values: Callable[[], None]) -> None:
        def wrap_hook(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            with self.suppress_errors("log the metrics"):
                log_values()
            return result

        self._patches.add(self._trainer.lightning_module, hook, wrap_hook)

    def _get_full_key(self, stage: Stage, name: str) -> str:
        key = self._config.format_key(stage, name)
        if key in self._module_keys:
            self.names_by_key.pop(key, None)
            self._progress_bar.pop(key, None)  # Lightning restores the module's value if it has `prog_bar=True`
            message = f"The module logs `{key}` itself, so the exact value is logged as `{key}_exact`."
            self.warn_once(stage, key, message)
            key += "_exact"
        self.names_by_key[key] = stage, name
        return key

    def _log_renamed(
        self,
        rename: Callable[[str], str],
        log_metrics: Callable[..., None],
        metrics: Mapping[str, float],
        step: int | None = None,
    ) -> None:
        """Call `log_metrics` with `rename` applied to the callback's keys only."""
        callback_keys = self.names_by_key.keys() - self._module_keys
        log_metrics({rename(key) if key in callback_keys else key: value for key, value in metrics.items()}, step)

    # Messages

    @contextlib.contextmanager
    def suppress_errors(self, task: str) -> Iterator[None]:
        """Turn exceptions into warnings during `fit`, except for warnings that the user's filters raise as errors."""
        try:
            yield
        except Exception as error:
            if not self._is_fit or isinstance(error, Warning):
                raise
            logging.getLogger(__name__).debug("Failed to %s.", task, exc_info=True)
            code = f"{task}: {type(error).__name__}"
            self.warn_once("train", code, f"Failed to {task} ({error!r}), so some metrics may be missing.")

    def log_loss_source(self, stage: Stage, source: str | None) -> None:
        if source is not None and stage not in self.described_stages:
            self.described_stages.add(stage)
            key = self._config.format_key(stage)
            rank_zero_info(f"`{key}` is computed in `{STEP_NAMES[stage]}` from {source}.")

    def raise_or_warn(self, stage: Stage, diagnostics: list[Diagnostic], is_stage_dropped: bool = False) -> None:
        """Warn about `diagnostics`, but raise errors in `validate` and `test`, whose only result is the metrics."""
        for diagnostic in diagnostics:
            if diagnostic.is_error and not self._is_fit:
                raise self.to_error(stage, diagnostic)
            is_step_metric = stage == "train" and diagnostic.code == NON_FINITE
            key = self._config.format_key(stage, "ppl_step" if is_step_metric else "ppl")
            step_name = f"`{STEP_NAMES[stage]}`"
            message = self._add_stages_hint(stage, diagnostic).format_warning(key, step_name, is_stage_dropped)
            self.warn_once(stage, diagnostic.code, message)

    def to_error(self, stage: Stage, diagnostic: Diagnostic) -> ValueError:
        key = self._config.format_key(stage)
        return self._add_stages_hint(stage, diagnostic).to_error("PerplexityCallback", key, f"`{STEP_NAMES[stage]}`")

    def warn_once(self, stage: Stage, code: str, message: str) -> None:
        if self._should_report(stage, code):
            warnings.warn(f"PerplexityCallback: {message}", PerplexityWarning, stacklevel=1)

    def _add_stages_hint(self, stage: Stage, diagnostic: Diagnostic) -> Diagnostic:
        if diagnostic.message != NO_LOSS:
            return diagnostic
        other_stages = tuple(other for other in self._config.stages if other != stage)
        return diagnostic._replace(message=f"{NO_LOSS} To exclude this stage, pass `stages={other_stages}`.")

    def _should_report(self, stage: Stage, code: str) -> bool:
        return self._report_filter.mark_if_new(stage, code) and self._trainer.is_global_zero


def find_loggers(trainer: Trainer, class_name: str) -> list[Logger]:
    return [logger for logger in trainer.loggers if internals.is_instance(logger, class_name)]
