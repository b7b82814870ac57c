"""TensorBoard output: Custom Scalars charts, HParams metric columns, and tables of the worst sequences."""

import functools
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import fsspec
from pytorch_lightning import Trainer

from ppl_metrics.aggregation.results import Summary
from ppl_metrics.aggregation.totals import WorstSequence
from ppl_metrics.data.batch import LoaderCollection
from ppl_metrics.lightning import curves, internals
from ppl_metrics.lightning.config import DEFAULT_KEY_FORMAT, CallbackConfig
from ppl_metrics.lightning.internals import PatchRegistry
from ppl_metrics.lightning.outliers import OutlierDetector
from ppl_metrics.lightning.reporter import Reporter, find_loggers
from ppl_metrics.lightning.worst_table import Decode, format_worst_table
from ppl_metrics.utilities.checks import Stage

Chart = list[str | list[str]]  # [chart type, tags or tag patterns]

_LAYOUT_TAG = b"custom_scalars__config__"
_LAYOUT_SEARCH_BYTES = 1 << 22  # a layout is written near the start of an event file


class TensorBoardWriter:
    """Writes one callback's output to the TensorBoard loggers. `all_configs` share one layout and one column list."""

    def __init__(
        self,
        trainer: Trainer,
        config: CallbackConfig,
        all_configs: list[CallbackConfig],
        reporter: Reporter,
        patches: PatchRegistry,
    ) -> None:
        self._trainer = trainer
        self._config = config
        self._all_configs = all_configs
        self._reporter = reporter
        self._patches = patches
        self._loggers: list[Any] = find_loggers(trainer, "TensorBoardLogger") if trainer.is_global_zero else []
        self._is_initialized = False
        self._outlier_detector = OutlierDetector()
        self._columns = []
        if trainer.state.fn == "fit":
            self._columns = [config.format_key("val") for config in all_configs if "val" in config.stages]
        for logger in self._loggers:
            patches.add(logger, "log_metrics", functools.partial(self._log_with_curves, logger), once=False)
            # TensorBoard keeps a run's first list of columns, and Lightning writes a list if it logs `hp_metric`.
            if self._columns and internals.logs_hp_metric(logger):
                patches.add(logger, "log_hyperparams", functools.partial(self._add_columns_first, logger))

    def close(self) -> None:
        for logger in self._loggers:
            with self._reporter.suppress_errors("write the TensorBoard charts"):
                curves.close_curves(logger)

    # Charts and columns

    def _log_with_curves(
        self, logger: Any, log: Callable[..., None], metrics: Mapping[str, float], *args: Any, **kwargs: Any
    ) -> None:
        log(metrics, *args, **kwargs)
        names = self._reporter.names_by_key
        points = [
            (curve, value)
            for key, value in metrics.items()
            if key in names and not isinstance(value, Mapping)  # an empty dict only declares an HParams column
            for curve in curves.iterate_curves(self._config, *names[key])
        ]
        if points:
            with self._reporter.suppress_errors("write the TensorBoard charts"):
                curves.write_curves(logger, points, step=args[0] if args else kwargs.get("step"))

    def _add_columns_first(
        self, logger: Any, log: Callable[..., None], params: Any, metrics: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if metrics is None:
            log(params, self._make_empty_columns(logger) | {"hp_metric": {}})
        log(params, metrics, *args, **kwargs)

    def _make_empty_columns(self, logger: Any) -> dict[str, Any]:
        """Map each column to an empty dict, which declares the column without logging a scalar."""
        return {internals.get_tag_prefix(logger) + key: {} for key in self._columns}

    def _initialize_once(self) -> None:
        """Write the columns, and the layout unless the user wrote one. TensorBoard shows only a run's last layout."""
        if self._is_initialized:
            return
        self._is_initialized = True
        for logger in self._loggers:
            with self._reporter.suppress_errors("initialize TensorBoard"):
                self._patches.remove(logger, "log_hyperparams")
                if self._columns:
                    logger.log_hyperparams(logger.hparams, self._make_empty_columns(logger))
                logger.experiment.flush()
                if not _has_layout(logger.log_dir):
                    logger.experiment.add_custom_scalars(self._build_layout(logger))

    def _build_layout(self, logger: Any) -> dict[str, dict[str, Chart]]:
        trainer = self._trainer
        if trainer.state.fn == "fit":
            loaders: dict[Stage, object] = {"train": trainer.train_dataloader}
            if trainer.enable_validation:
                loaders["val"] = trainer.val_dataloaders
        else:
            loaders = {"test" if trainer.state.fn == "test" else "val": internals.get_running_loaders(trainer)}

        has_epochs = "train" in loaders and math.isfinite(trainer.num_training_batches)

        # TensorBoard merges the layouts of all runs by category and title.
        layout: dict[str, dict[str, Chart]] = {}
        for config in self._all_configs:
            category = "Perplexity" + ("" if config.key_format == DEFAULT_KEY_FORMAT else f", {config.key_format}")
            enabled_loaders = {stage: nested for stage, nested in loaders.items() if stage in config.stages}
            for title, chart in _iterate_charts(config, internals.get_tag_prefix(logger), enabled_loaders, has_epochs):
                layout.setdefault(category, {})[config.prefix + title] = chart
        return layout

    # Tables

    def write_window(self, summary: Summary, step: int) -> None:
        """Write the worst sequences of the logging window that ends at `step`, if they are outliers."""
        self._initialize_once()
        worst = summary.log_window.worst
        if self._loggers and worst and self._outlier_detector.add_window(worst[0]):
            caption = f"The worst sequences of the logging window that ends at step {step}."
            self._write_training_tables(worst, caption, summary, step)

    def write_epoch(self, stage: Stage, summary: Summary, step: int) -> None:
        """Write the worst sequences of a training epoch, or of a validation or test run."""
        self._initialize_once()
        if not self._loggers or not summary.worst:
            return
        if stage != "train":
            caption = f"The worst sequences of the {'test' if stage == 'test' else 'validation'} run at step {step}."
            self._write_tables(stage, {caption: summary.worst}, step)
            return
        if summary.log_window.worst:  # training may end before the next logging step
            self._outlier_detector.record(summary.log_window.worst[0])
        caption = f"The worst sequences of epoch {self._trainer.current_epoch}, from its start to step {step}."
        self._write_training_tables(summary.worst, caption, summary, step)

    def _write_training_tables(self, worst: Sequence[WorstSequence], caption: str, summary: Summary, step: int) -> None:
        """Append the other outliers, because TensorBoard may discard every table but the last."""
        outliers = self._outlier_detector.get_outliers(summary.worst[:1], excluded=worst)
        self._write_tables("train", {caption: worst, "The worst sequence of each other loss spike.": outliers}, step)

    def _write_tables(self, stage: Stage, tables: Mapping[str, Sequence[WorstSequence]], step: int) -> None:
        """Write each non-empty table with its caption. If `decode` raises, omit the text columns and warn."""

        def format_tables(decode: Decode | None) -> str:
            return "\n\n".join(
                f"{format_worst_table(rows, self._config.options.unit, decode, stage == 'train')}\n\n{caption}"
                for caption, rows in tables.items()
                if rows
            )

        key = self._config.format_key(stage, "worst")
        try:
            text = format_tables(self._config.decode)
        except Exception as error:
            logging.getLogger(__name__).debug("`decode` failed.", exc_info=True)
            message = f"The `{key}` table has no text, because `decode` failed ({error!r})."
            self._reporter.warn_once(stage, "decode", message)
            text = format_tables(decode=None)
        for logger in self._loggers:
            logger.experiment.add_text(internals.get_tag_prefix(logger) + key, text, step)


def _iterate_charts(
    config: CallbackConfig, tag_prefix: str, loaders: dict[Stage, object], has_epochs: bool
) -> Iterator[tuple[str, Chart]]:
    """Yield the title and layout of each chart. `loaders` has the dataloaders of each enabled stage, training first."""
    options = config.options

    def make_chart(stage: str, metric: str, kind: str) -> Chart:
        return ["Multiline", [f"^{re.escape(tag_prefix + curves.get_chart_tag(config, stage, metric, kind))}$"]]

    yield "perplexity by stage", make_chart("all", "ppl", "stage")
    if "train" in loaders:
        if has_epochs:
            yield "perplexity by stage, whole epochs", make_chart("all", "ppl_epoch", "stage")
        pattern = f"^{re.escape(tag_prefix + config.format_key('train', 'ppl_step_max'))}(_exact)?$"
        yield "train perplexity of the worst batch", ["Multiline", [pattern]]
    for stage, nested in loaders.items():
        if options.group_by is not None or len(LoaderCollection(nested).loader_infos) > 1:
            yield f"{stage} perplexity by dataset (up to {curves.MAX_CURVES})", make_chart(stage, "ppl", "dataset")

    for stage in list(loaders)[-1:]:  # the evaluation stage if there is one, otherwise training
        if options.interval:
            tags = [tag_prefix + config.format_key(stage, name) for name in ("ppl", "ppl_low", "ppl_high")]
            yield f"{stage} perplexity, {100 * options.interval:g}% interval", ["Margin", tags]
        if options.by_position:
            yield f"{stage} cross-entropy by position (last {curves.MAX_CURVES})", make_chart(stage, "ce", "position")


def _has_layout(log_dir: str) -> bool:
    filesystem, directory = fsspec.core.url_to_fs(log_dir)
    event_files = [path for path in filesystem.ls(directory, detail=False) if "tfevents" in path.rpartition("/")[2]]
    return any(_LAYOUT_TAG in filesystem.head(path, _LAYOUT_SEARCH_BYTES) for path in event_files)
