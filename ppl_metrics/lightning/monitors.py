"""Raise before training if a checkpoint, early stopping or a scheduler monitors a key that nothing will log."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pytorch_lightning import Trainer

from ppl_metrics.aggregation.results import Summary
from ppl_metrics.data.batch import LoaderCollection
from ppl_metrics.lightning import internals
from ppl_metrics.lightning.config import DEFAULT_KEY_FORMAT, STEP_NAMES, CallbackConfig
from ppl_metrics.lightning.reporter import Reporter
from ppl_metrics.lightning.user_logging import may_log_metric
from ppl_metrics.utilities.checks import Stage
from ppl_metrics.utilities.exceptions import BATCH, POOLED_KEYS, Diagnostic

# The option that each metric requires, if any.
_EPOCH_METRICS: dict[str, str | None] = {
    **dict.fromkeys(["ppl", "ce", "tokens", "ppl_macro"]),
    **{"ppl_low": "interval", "ppl_high": "interval", "bpb": "token_bytes", "ce_position": "by_position"},
    **{"accuracy": "accuracy", "entropy": "entropy"},
}
_STEP_METRICS: dict[str, str | None] = {
    **dict.fromkeys(["ppl_step", "ce_step", "ppl_step_max", "tokens_seen"]),
    **{"accuracy_step": "accuracy", "entropy_step": "entropy"},
}


class _MetricKey(NamedTuple):
    """The components of a monitored key."""

    stage: Stage
    metric: str
    suffix: str  # "", or a slash and the name of a group, dataloader or position bucket

    @property
    def needs_groups(self) -> bool:
        return self.metric == "ppl_macro" or (bool(self.suffix) and self.metric != "ce_position")


class MonitorValidator:
    """Checks the monitors of one `fit` against the keys of `config`. Every rank makes the same decision."""

    def __init__(
        self, trainer: Trainer, config: CallbackConfig, all_configs: list[CallbackConfig], reporter: Reporter
    ) -> None:
        self._trainer = trainer
        self._config = config
        self._other_configs = [other for other in all_configs if other is not config]
        self._reporter = reporter
        self._logged_keys: dict[Stage, set[str]] = {}  # by the module, for each stage whose step has run

    def record_logged_keys(self, stage: Stage) -> None:
        """Record what the module has logged in the sanity check or in the first training step."""
        self._logged_keys[stage] = internals.get_logged_keys(self._trainer)

    def validate(self, summaries: Mapping[Stage, Summary]) -> None:
        """Raise for a monitor that the configuration or the first batches in `summaries` leave without a value."""
        for owner, key in _iterate_monitors(self._trainer):
            if any(_parse_key(other, key, other.stages) for other in self._other_configs):
                continue
            parsed = _parse_key(self._config, key, tuple(STEP_NAMES), is_exact=False)
            if parsed is None or key in self._reporter.latest_metrics:  # restored from a checkpoint
                continue
            cause = self._find_configuration_error(key, parsed)
            error_type = ValueError
            if cause is None and (diagnostic := self._find_diagnostic(summaries.get(parsed.stage), parsed)):
                error = self._reporter.to_error(parsed.stage, diagnostic)
                cause, error_type = str(error), type(error)
            if cause is not None and not self._may_be_logged_by_user(key, parsed.stage, parsed.metric):
                raise error_type(f"{owner} monitors `{key}`, which will not be logged. {cause}")

    def _may_be_logged_by_user(self, key: str, stage: Stage, metric: str) -> bool:
        are_logged_keys_known = stage in self._logged_keys or (stage == "val" and not self._trainer.enable_validation)
        is_logged = any(key in keys for keys in self._logged_keys.values())
        may_log = is_logged or may_log_metric(self._trainer, key, metric, are_logged_keys_known)
        return self._trainer.strategy.reduce_boolean_decision(may_log, all=False)

    def _find_configuration_error(self, key: str, parsed: _MetricKey) -> str | None:
        config, trainer = self._config, self._trainer
        stage, metric, suffix = parsed
        if stage == "test":
            return "`fit` runs no test. Monitor a validation or training key."
        if stage not in config.stages:
            return f"PerplexityCallback has `stages={config.stages}`. Add {stage!r}, or monitor another key."
        if stage == "val" and not trainer.enable_validation:
            return f"Validation is disabled. Enable it, or monitor `{config.format_key('train')}`."
        if _parse_key(config, key, (stage,)) is None:
            expected_key = config.format_key(stage, metric + suffix)
            return f"With its `prefix` and `key_format`, PerplexityCallback logs `{expected_key}`. Monitor that key."
        option = _get_metrics(config, stage)[metric]
        if option is not None and option not in config.options.enabled_options:
            return f"Pass `{option}` to PerplexityCallback, or monitor another key."

        loaders = trainer.train_dataloader if stage == "train" else trainer.val_dataloaders
        if parsed.needs_groups and config.options.group_by is None and loaders is not None:
            names = [loader.name for loader in LoaderCollection(loaders).loader_infos]
            if len(names) == 1:
                return "It requires `group_by` or several dataloaders. Add either, or monitor another key."
            if suffix and suffix[1:].removesuffix("_exact") not in names:
                return f"The dataloaders are named {names}. Monitor the key of one of them."
        return None

    def _find_diagnostic(self, summary: Summary | None, parsed: _MetricKey) -> Diagnostic | None:
        """Return the diagnostic of the first batches that invalidates the key."""
        if summary is None:
            return None
        stage, metric, suffix = parsed
        if summary.has_only_skipped_batches:
            # A step that also logs nothing may have returned early, as some do in the sanity check.
            has_run = self._trainer.strategy.reduce_boolean_decision(bool(self._logged_keys.get(stage)), all=False)
            return summary.failure if stage == "val" and has_run else None
        requirements = [_get_metrics(self._config, stage)[metric], None if summary.batch_count else BATCH]
        requirements.append(None if suffix else POOLED_KEYS)
        if parsed.needs_groups and not any(key.startswith("loader/") for key in summary.epoch.sums):
            requirements.append("group_by")
        diagnostics = summary.epoch.diagnostics.values()
        return next((item for item in diagnostics if item.invalidates and item.invalidates in requirements), None)


def _iterate_monitors(trainer: Any) -> Iterator[tuple[str, str]]:
    """Yield the owner and key of each monitor that needs a value. `strict=False` declares a key to be optional."""
    for callback in trainer.callbacks:
        is_checkpoint = internals.is_instance(callback, "ModelCheckpoint") and callback.save_top_k != 0
        is_early_stopping = internals.is_instance(callback, "EarlyStopping") and callback.strict
        if (is_checkpoint or is_early_stopping) and callback.monitor:
            yield f"`{type(callback).__name__}`", callback.monitor
    if trainer.lightning_module.automatic_optimization:
        for scheduler_config in trainer.lr_scheduler_configs:
            if scheduler_config.reduce_on_plateau and scheduler_config.strict and scheduler_config.monitor:
                yield f"`{type(scheduler_config.scheduler).__name__}`", scheduler_config.monitor


def _get_metrics(config: CallbackConfig, stage: Stage) -> dict[str, str | None]:
    """Return the names of the metrics that `stage` can have, each with the option that it requires."""
    metrics = _EPOCH_METRICS | (_STEP_METRICS if stage == "train" else {})
    for metric in config.options.metrics.values():
        metrics |= dict.fromkeys(metric.keys, "metrics" if metric.needs_tokens else None)
    return metrics


def _parse_key(config: CallbackConfig, key: str, stages: tuple[Stage, ...], is_exact: bool = True) -> _MetricKey | None:
    """Return the stage and name of `key`. Unless `is_exact`, also accept it with no prefix or with a common format."""
    prefixes = [config.prefix] if is_exact else [config.prefix, ""]
    key_formats = [config.key_format] if is_exact else [config.key_format, DEFAULT_KEY_FORMAT, "{stage}/{name}"]
    for prefix, key_format, stage in itertools.product(prefixes, key_formats, stages):
        for metric in sorted(_get_metrics(config, stage), key=len, reverse=True):
            name, slash, rest = metric.partition("/")
            stem = prefix + key_format.format(stage=stage, name=name) + slash + rest
            if key == stem or key.startswith(f"{stem}/"):
                return _MetricKey(stage, metric, key.removeprefix(stem))
    return None
