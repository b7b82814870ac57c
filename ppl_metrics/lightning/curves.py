"""Copy the curves that share a chart to sub-runs of a TensorBoard run, because TensorBoard assigns colors by run."""

import contextlib
import importlib.util
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import fsspec

from ppl_metrics.lightning import internals
from ppl_metrics.lightning.config import CallbackConfig
from ppl_metrics.utilities.checks import Stage
from ppl_metrics.utilities.metric_names import append_checksum, sanitize_directory_name

MAX_CURVES = 7  # per kind of sub-run. TensorBoard has 7 colors, and every open sub-run has a writer thread.

# TensorBoard sorts runs by the time of their first event, then by name, and cycles through its colors. With one early
# time per kind, the curves of a chart are adjacent across runs, as are the main runs, so their colors differ.
_START_TIMES = {"stage": 1.0, "dataset": 2.0, "position": 3.0}
_START_FILE_NAME = "events.out.tfevents.0000000000.start"


class Curve(NamedTuple):
    """One line of a chart: a tag in the sub-run that `kind` and `label` identify."""

    kind: str  # a key of `_START_TIMES`
    label: str  # the stage, dataset or position bucket
    tag: str  # shared by the curves of one chart


def get_chart_tag(config: CallbackConfig, stage: str, metric: str, kind: str) -> str:
    """Return the tag that the sub-runs of one chart share, such as "val_ppl_by_dataset"."""
    return config.format_key("all" if kind == "stage" else stage, f"{metric}_by_{kind}")


def iterate_curves(config: CallbackConfig, stage: Stage, name: str) -> Iterator[Curve]:
    """Yield the curves that display the metric `name`, such as "ppl/wiki"."""
    metric, slash, label = name.partition("/")
    current_metric = "ppl_step" if stage == "train" else "ppl"
    if metric == "ce_position":
        yield Curve("position", label, get_chart_tag(config, stage, "ce", "position"))
    elif slash and metric == current_metric:
        yield Curve("dataset", label, get_chart_tag(config, stage, "ppl", "dataset"))
    if name == current_metric:
        yield Curve("stage", stage, get_chart_tag(config, stage, "ppl", "stage"))
    if name == "ppl":
        yield Curve("stage", stage, get_chart_tag(config, stage, "ppl_epoch", "stage"))


class _SubRuns:
    """The sub-runs in the directory of one logger, including those that a resumed run wrote earlier."""

    def __init__(self, logger: Any) -> None:
        self._log_dir = str(logger.log_dir).rstrip("/")
        self._writer_class = type(logger.experiment)
        self._writers: dict[tuple[str, str], Any] = {}  # by kind and label; None if the limit is reached
        filesystem, path = fsspec.core.url_to_fs(self._log_dir)
        self._directories = {entry.rstrip("/").rpartition("/")[2] for entry in filesystem.ls(path, detail=False)}

    def get_writer(self, kind: str, label: str) -> Any:
        if (kind, label) not in self._writers:
            self._writers[kind, label] = None  # a failure is not retried at every logging step
            self._writers[kind, label] = self._create_writer(kind, label)
        return self._writers[kind, label]

    def _create_writer(self, kind: str, label: str) -> Any:
        directory = label if kind == "stage" else f"{kind}-{sanitize_directory_name(label)}"
        if directory not in self._directories and directory.casefold() in map(str.casefold, self._directories):
            directory = append_checksum(directory, label)  # the file system may ignore case
        is_new = directory not in self._directories
        if is_new and sum(name.startswith(f"{kind}-") for name in self._directories) >= MAX_CURVES:
            return None
        self._directories.add(directory)
        _write_start_time(f"{self._log_dir}/{directory}", _START_TIMES[kind])
        return self._writer_class(f"{self._log_dir}/{directory}")

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for writer in filter(None, self._writers.values()):
                stack.callback(writer.close)


# The callbacks of a Trainer share the writers, because TensorBoard may read only the newest file of a directory.
_SUB_RUNS: weakref.WeakKeyDictionary[Any, _SubRuns] = weakref.WeakKeyDictionary()


def write_curves(logger: Any, points: list[tuple[Curve, float]], step: int | None) -> None:
    """Write one value to each curve. Sub-runs are opened on demand, and stay open until `close_curves`."""
    if logger not in _SUB_RUNS:
        _SUB_RUNS[logger] = _SubRuns(logger)
    tag_prefix = internals.get_tag_prefix(logger)
    for curve, value in sorted(points, key=_get_priority):
        if writer := _SUB_RUNS[logger].get_writer(curve.kind, curve.label):
            writer.add_scalar(tag_prefix + curve.tag, value, step)


def close_curves(logger: Any) -> None:
    """Flush and close the sub-runs of `logger`."""
    if sub_runs := _SUB_RUNS.pop(logger, None):
        sub_runs.close()


def _get_priority(point: tuple[Curve, float]) -> tuple[int, str]:
    """Within `MAX_CURVES`, prefer the last position buckets, and the datasets in alphabetical order."""
    curve = point[0]
    return -int(curve.label.partition("-")[0]) if curve.kind == "position" else 0, curve.label


def _write_start_time(directory: str, wall_time: float) -> None:
    if not importlib.util.find_spec("tensorboard"):  # Lightning can also log with tensorboardX
        return
    event = importlib.import_module("tensorboard.compat.proto.event_pb2").Event(wall_time=wall_time)
    record_writer = importlib.import_module("tensorboard.summary.writer.record_writer")
    filesystem, path = fsspec.core.url_to_fs(directory)
    filesystem.makedirs(path, exist_ok=True)
    if not filesystem.exists(f"{path}/{_START_FILE_NAME}"):
        with filesystem.open(f"{path}/{_START_FILE_NAME}", "wb") as file:
            record_writer.RecordWriter(file).write(event.SerializeToString())
