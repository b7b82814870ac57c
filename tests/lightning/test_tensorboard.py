"""TensorBoard's custom scalar layout and hyperparameter columns."""

import os
import re
import threading
from pathlib import Path

import fsspec
import pytest
import torch.nn.functional as F
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.plugins.hparams.metadata import EXPERIMENT_TAG, parse_experiment_plugin_data
from torch.utils.data import DataLoader

from ppl_metrics import PerplexityCallback
from tests.support.events import load_plugin_events, read_layouts
from tests.support.helpers import approx
from tests.support.models import (
    Bigram,
    compute_expected_metrics,
    make_loader,
    make_tokens,
    make_trainer,
    read_scalars,
    run_fit,
)

DATA, OTHER_DATA = make_tokens(10), make_tokens(7, seed=1)


def read_charts(log_dir):
    """Return {chart title: {run directory: [(step, value), ...]}}, as TensorBoard would match the layout."""
    (layout,) = read_layouts(str(log_dir))
    directories = [Path(log_dir), *filter(Path.is_dir, Path(log_dir).iterdir())]
    scalars = {str(directory.relative_to(log_dir)): read_scalars(directory) for directory in directories}
    charts = {}
    for chart in (chart for category in layout.category for chart in category.chart):
        curves = [
            (run, points)
            for run, points_by_tag in scalars.items()
            for tag, points in points_by_tag.items()
            if any(re.match(pattern, tag) for pattern in chart.multiline.tag)
        ]
        charts[chart.title] = dict(curves)
        assert len(dict(curves)) == len(curves), "two curves of one run would have the same color"
    return charts


@pytest.mark.parametrize("separator", ["_", "/"])
def test_charts_have_one_sub_run_per_curve(separator, tmp_path):
    key_format = f"{{stage}}{separator}{{name}}"
    trainer = make_trainer(
        PerplexityCallback(prefix="a+(", interval=0.95, by_position=True, key_format=key_format),
        PerplexityCallback(prefix="b", group_by=lambda batch: "web"),
        logger=TensorBoardLogger(tmp_path, prefix="run"),
        max_epochs=2,
        log_every_n_steps=2,
    )
    trainer.fit(Bigram(lr=1.0), make_loader(*DATA), {"x": make_loader(*DATA), "y": make_loader(*OTHER_DATA)})
    tags, charts = read_scalars(trainer.log_dir), read_charts(trainer.log_dir)

    def get_points(stage, name):
        return tags[f"run-a+({stage}{separator}{name}"]

    train_points, val_points = get_points("train", "ppl_step"), get_points("val", "ppl")
    assert charts["a+(perplexity by stage"] == {"train": train_points, "val": val_points}
    assert charts["bperplexity by stage"] == {"train": train_points, "val": val_points}
    assert charts["a+(perplexity by stage, whole epochs"] == {"train": get_points("train", "ppl"), "val": val_points}
    assert charts["a+(train perplexity of the worst batch"] == {".": get_points("train", "ppl_step_max")}
    assert charts["btrain perplexity by dataset (up to 7)"] == {"dataset-web": tags["run-btrain_ppl_step/web"]}
    assert charts["a+(val perplexity by dataset (up to 7)"] == {
        f"dataset-{name}": get_points("val", f"ppl/{name}") for name in "xy"
    }
    assert charts["a+(val cross-entropy by position (last 7)"] == {
        f"position-{bucket}": get_points("val", f"ce_position/{bucket}") for bucket in ("1-1", "2-3", "4-7")
    }
    categories = read_layouts(trainer.log_dir)[0].category
    (band,) = [series for category in categories for chart in category.chart for series in chart.margin.series]
    assert tags[band.lower][0][1] < tags[band.value][0][1] < tags[band.upper][0][1]


def validate_groups(names, logger):
    loader = DataLoader(list(zip(*make_tokens(len(names)), names, strict=True)), 100)
    return make_trainer(PerplexityCallback(group_by=2), logger=logger).validate(Bigram(), loader, verbose=False)


def test_sub_runs_are_limited_and_have_safe_names(tmp_path):
    names = ["../../x", "/a", "A", "A::b", "a", "a" * 300, "a.tfevents.", *(f"z{index}" for index in range(60))]
    threads = set(threading.enumerate())
    validate_groups(names, TensorBoardLogger(tmp_path, name="", version="run"))
    directories = sorted(path.name for path in (tmp_path / "run").glob("dataset-*"))
    assert len({name.casefold() for name in directories}) == 7
    assert not any("tfevents" in name or name.startswith("dataset-z") for name in directories)
    assert os.listdir(tmp_path) == ["run"]
    assert set(threading.enumerate()) <= threads
    assert "val_ppl/z59" in read_scalars(tmp_path / "run")

    validate_groups(["0", "a"], TensorBoardLogger(tmp_path, name="", version="run"))  # continues the same directory
    curves = read_charts(tmp_path / "run")["val perplexity by dataset (up to 7)"]
    assert sorted(curves) == directories
    assert sorted(map(len, curves.values())) == [1] * 6 + [2]


def test_curves_of_one_chart_are_adjacent_in_tensorboard_run_order(tmp_path):
    for _ in range(2):
        validate_groups(["a", "b"], TensorBoardLogger(tmp_path, name=""))
    runs = [path for path in tmp_path.rglob("*") if path.is_dir()]
    runs.sort(key=lambda path: (load_plugin_events(str(path)).FirstEventTimestamp(), path))
    assert [path.name for path in runs] == ["val"] * 2 + ["dataset-a", "dataset-b"] * 2 + ["version_0", "version_1"]


def test_sub_runs_in_remote_directory(tmp_path):
    log_dir = f"memory://{tmp_path.name}"
    validate_groups(["a", "b"], TensorBoardLogger(log_dir, name="", version="run"))
    filesystem, path = fsspec.core.url_to_fs(log_dir)
    contents = filesystem.cat(f"{path}/run/dataset-b/*")
    filesystem.rm(path, recursive=True)
    assert any(b"val_ppl_by_dataset" in content for content in contents.values())


def test_charts_use_exact_value_if_module_logs_the_key(tmp_path):
    class Module(Bigram):
        def validation_step(self, batch, batch_idx):
            self.log("val/ppl", -1.0)
            return F.cross_entropy(self(batch[0]).mT, batch[1])

    trainer = run_fit(
        Module(), DATA, PerplexityCallback(key_format="{stage}/{name}"), logger=TensorBoardLogger(tmp_path)
    )
    expected = [(2, approx(compute_expected_metrics("val", *DATA)["val_ppl"]))]
    assert read_charts(trainer.log_dir)["perplexity by stage"]["val"] == expected
    assert read_scalars(trainer.log_dir)["val/ppl_exact"] == expected


def test_user_layout_preserved(tmp_path):
    user_callback = LambdaCallback(
        on_train_start=lambda t, m: t.logger.experiment.add_custom_scalars({"custom": {"a": ["Multiline", ["a"]]}})
    )
    trainer = run_fit(Bigram(), DATA, PerplexityCallback(), user_callback, logger=TensorBoardLogger(tmp_path))
    assert [layout.category[0].title for layout in read_layouts(trainer.log_dir)] == ["custom"]


class WithHparams(Bigram):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()


def read_first_experiment(log_dir):
    return parse_experiment_plugin_data(load_plugin_events(log_dir).PluginTagToContent("hparams")[EXPERIMENT_TAG])


@pytest.mark.parametrize(("module_class", "hparams"), [(WithHparams, ["width"]), (Bigram, [])])
@pytest.mark.parametrize("hp_metric", [True, False])
@pytest.mark.filterwarnings("error::ppl_metrics.PerplexityWarning")
def test_hparams_include_val_ppl_without_placeholder(module_class, hparams, hp_metric, tmp_path):
    trainer = run_fit(module_class(), DATA, logger=TensorBoardLogger(tmp_path, default_hp_metric=hp_metric))
    experiment = read_first_experiment(trainer.log_dir)
    assert "val_ppl" in [info.name.tag for info in experiment.metric_infos]
    assert [info.name for info in experiment.hparam_infos] == hparams
    assert read_scalars(trainer.log_dir)["val_ppl"] == [(2, approx(compute_expected_metrics("val", *DATA)["val_ppl"]))]


def test_user_hparams_columns_preserved(tmp_path):
    user_callback = LambdaCallback(on_train_start=lambda t, m: t.logger.log_hyperparams({"depth": 2}, {"custom": 0}))
    trainer = run_fit(
        WithHparams(),
        DATA,
        PerplexityCallback(),
        user_callback,
        logger=TensorBoardLogger(tmp_path, default_hp_metric=False),
    )
    assert [info.name.tag for info in read_first_experiment(trainer.log_dir).metric_infos] == ["custom"]
