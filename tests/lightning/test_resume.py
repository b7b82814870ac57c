"""The callback's state dict: resuming from any hook, and loading the states of released versions."""

import copy
import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from torchdata.stateful_dataloader import StatefulDataLoader

from ppl_metrics import PerplexityCallback
from tests.support.helpers import ROOT, approx
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    make_loader,
    make_tokens,
    make_trainer,
    read_scalars,
    return_logits,
    run_fit,
)

DATA = make_tokens(14)
STATE_KEY = "PerplexityCallback(prefix='')"
pytestmark = pytest.mark.filterwarnings("ignore:.*resuming from a checkpoint", "ignore:Checkpoint directory")


def run_and_read_train_scalars(log_dir, *callbacks, step=compute_mean_loss, ckpt_path=None, batch_size=4, **options):
    logger = TensorBoardLogger(log_dir)
    callback = PerplexityCallback(
        interval=0.9, by_position=True, group_by=2, token_bytes=range(11), accuracy=True, entropy=True, worst=2
    )
    trainer = make_trainer(*callbacks, callback, logger=logger, max_epochs=3, log_every_n_steps=3, **options)
    data = (*DATA, torch.arange(14) % 2)
    train_loader = make_loader(*data, batch_size=batch_size, loader_class=StatefulDataLoader)
    trainer.fit(Bigram(step, lr=0.5), train_loader, make_loader(*data), ckpt_path=ckpt_path)
    scalars = read_scalars(logger.log_dir)
    return {(tag, step): value for tag in scalars if tag.startswith("train_") for step, value in scalars[tag]}


def make_checkpoint_callback(hook, paths):
    """Create a user callback that saves a checkpoint in `hook` and appends its path to `paths`."""

    def save_checkpoint(trainer, *args):
        if not trainer.sanity_checking:
            paths.append(f"{hook}-{len(paths)}.ckpt")
            trainer.save_checkpoint(paths[-1])

    return LambdaCallback(**{hook: save_checkpoint})


@pytest.mark.parametrize("step", [compute_mean_loss, return_logits])
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
def test_resume_from_any_hook_matches_uninterrupted_run(hook, step, tmp_path):
    paths = []
    uninterrupted = run_and_read_train_scalars(tmp_path, make_checkpoint_callback(hook, paths), step=step)
    for path in paths:
        global_step = torch.load(path, weights_only=True)["global_step"]
        resumed = run_and_read_train_scalars(
            tmp_path, EarlyStopping("val_ppl", strict=global_step > 4), step=step, ckpt_path=path
        )
        assert resumed == approx({key: uninterrupted[key] for key in resumed})
        # Lightning runs one empty epoch after it restores an exhausted stateful dataloader.
        end_step = 8 if hook == "on_train_batch_end" and global_step % 4 == 0 else 12
        assert {key for key in uninterrupted if global_step <= key[1] < end_step} <= resumed.keys()
        if hook == "on_train_batch_end":  # the epoch metrics are not logged yet
            assert ("train_ppl", (global_step - 1) // 4 * 4 + 3) in resumed


@settings(max_examples=12)
@given(st.integers(2, 7), st.integers(1, 3), st.lists(st.integers(0, 99), min_size=2, max_size=2))
def test_resume_repeatedly_with_any_batch_size_and_accumulation(batch_size, accumulation, checkpoint_indices):
    data, path = make_tokens(15, seed=batch_size), None
    for checkpoint_index in checkpoint_indices:
        paths = []
        trainer = make_trainer(
            make_checkpoint_callback("on_train_batch_end", paths),
            PerplexityCallback(),
            accumulate_grad_batches=accumulation,
        )
        trainer.fit(
            Bigram(), make_loader(*data, batch_size=batch_size, loader_class=StatefulDataLoader), ckpt_path=path
        )
        assert_logged(trainer, compute_expected_metrics("train", *data))
        if paths:
            path = "selected.ckpt"
            torch.save(torch.load(paths[checkpoint_index % len(paths)]), path)


@pytest.mark.parametrize("epochs", [1, 2])
def test_resume_logs_skipped_epoch_end_separately(epochs, tmp_path):
    paths, other_data = [], make_tokens(14, seed=5)
    run_fit(Bigram(), DATA, make_checkpoint_callback("on_train_batch_end", paths), PerplexityCallback())
    trainer = make_trainer(logger=TensorBoardLogger(tmp_path), max_epochs=epochs)
    trainer.fit(Bigram(), make_loader(*other_data), ckpt_path=paths[-1])
    first, second = (compute_expected_metrics("train", *data)["train_ppl"] for data in (DATA, other_data))
    assert read_scalars(trainer.log_dir)["train_ppl"] == [(3, approx(first)), (7, approx(second))][:epochs]
    assert dict(read_scalars(trainer.log_dir)["epoch"])[3] == 0


def test_resume_with_stateless_dataloader_counts_repeated_batches():
    paths = []
    run_fit(Bigram(), DATA, make_checkpoint_callback("on_train_batch_end", paths), PerplexityCallback())
    trainer = make_trainer()
    trainer.fit(Bigram(), make_loader(*DATA), ckpt_path=paths[0])
    assert_logged(
        trainer, compute_expected_metrics("train", *(torch.cat([tensor[:4], tensor[:12]]) for tensor in DATA))
    )


@pytest.mark.parametrize("loader_class", [StatefulDataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("stop_step", [2, 4, 5])
def test_resume_after_max_steps_covers_current_epoch(stop_step, loader_class):
    epoch_batches, checks = [], []

    def record_batch(trainer, module, outputs, batch, index):
        epoch_batches[index:] = [batch]

    def assert_epoch_metrics(trainer, module):
        checks.append(
            assert_logged(trainer, compute_expected_metrics("train", *map(torch.cat, zip(*epoch_batches, strict=True))))
        )

    path, recorder = None, LambdaCallback(on_train_batch_end=record_batch)
    for steps in (stop_step, 11):
        module = Bigram()
        module.on_train_epoch_end = lambda module=module: assert_epoch_metrics(module.trainer, module)
        trainer = make_trainer(PerplexityCallback(), recorder, ModelCheckpoint(), max_steps=steps, max_epochs=-1)
        trainer.fit(module, make_loader(*DATA, loader_class=loader_class), ckpt_path=path)
        path = trainer.checkpoint_callback.best_model_path
    assert len(checks) >= 3


def test_resume_restores_monitored_metrics():
    checkpoint = ModelCheckpoint(save_on_train_epoch_end=False, save_top_k=-1)
    run_fit(Bigram(), DATA, checkpoint, PerplexityCallback())
    trainer = make_trainer(EarlyStopping("val_ppl"), PerplexityCallback(), max_epochs=2, limit_val_batches=0)
    trainer.fit(Bigram(), make_loader(*DATA), ckpt_path=checkpoint.best_model_path)
    assert_logged(trainer, compute_expected_metrics("train", *DATA), compute_expected_metrics("val", *DATA))


def resume_from_state(state, callback):
    paths = []
    run_fit(Bigram(), DATA, make_checkpoint_callback("on_train_batch_end", paths), callback)
    checkpoint = torch.load(paths[1], weights_only=True)
    checkpoint["callbacks"] = {} if state is None else {STATE_KEY: state}
    torch.save(checkpoint, "edited.ckpt")
    trainer = make_trainer(callback, log_every_n_steps=4)
    trainer.fit(Bigram(), make_loader(*DATA), ckpt_path="edited.ckpt")
    return trainer


VERSION_1_STATE = json.loads((ROOT / "tests" / "released" / "callback_state_1.json").read_text())


def test_state_version_1_loads():
    callback = PerplexityCallback(interval=0.9, by_position=True, group_by=2, token_bytes=range(11))
    callback.load_state_dict(copy.deepcopy(VERSION_1_STATE))
    state = callback.state_dict()
    for scope, table in VERSION_1_STATE["totals"].items():
        assert {key: state["totals"][scope][key][: len(row)] for key, row in table.items()} == table
    assert all(state[key] == VERSION_1_STATE[key] for key in ("complete", "epoch_batches", "epoch_due_at", "latest"))
    trainer = resume_from_state(VERSION_1_STATE, PerplexityCallback())
    new_metrics = compute_expected_metrics("train", *(tensor[:8] for tensor in DATA))
    token_count = 10 + new_metrics["train_tokens"]
    ce = (25 + new_metrics["train_ce"] * new_metrics["train_tokens"]) / token_count
    assert_logged(
        trainer, {"train_tokens": token_count, "train_ce": ce, "train_tokens_seen": token_count + 100, "val_ppl": 12.5}
    )


def test_state_version_2_loads():
    released_state = json.loads((ROOT / "tests" / "released" / "callback_state_2.json").read_text())
    options = {"interval": 0.9, "by_position": True, "token_bytes": range(11), "accuracy": True, "entropy": True}
    callback = PerplexityCallback(group_by=2, worst=2, decode=str, **options)
    callback.load_state_dict(copy.deepcopy(released_state))
    state = callback.state_dict()
    assert all(state[key] == released_state[key] for key in released_state.keys() - {"version", "worst"})
    assert [
        {key: new[key] for key in old} for new, old in zip(state["worst"], released_state["worst"], strict=True)
    ] == released_state["worst"]


def test_state_version_3_loads():
    released_state = json.loads((ROOT / "tests" / "released" / "callback_state_3.json").read_text())
    options = {"interval": 0.9, "by_position": True, "token_bytes": range(11), "accuracy": True, "entropy": True}
    callback = PerplexityCallback(group_by=2, sample_id=3, worst=2, decode=str, **options)
    callback.load_state_dict(copy.deepcopy(released_state))
    assert callback.state_dict() == released_state | {"version": 4, "metrics": {}}


def test_state_version_2_unnamed_totals_resolved():
    released_state = json.loads((ROOT / "tests" / "released" / "callback_state_2.json").read_text())
    released_state["totals"]["train"] = {"all/": [8.0, 4.0], "unnamed/4651653545242295833": [8.0, 4.0]}
    released_state |= {"epoch": 0, "epoch_due_at": 1, "worst": []}
    trainer = resume_from_state(released_state, PerplexityCallback(group_by=lambda batch: "wiki"))
    assert_logged(trainer, {"train_tokens/wiki": 4 + (DATA[1][:8] != -100).sum().item()})


def test_resume_with_new_option_requires_full_epoch():
    trainer = resume_from_state(VERSION_1_STATE | {"epoch_extras": []}, PerplexityCallback(interval=0.9))
    assert "train_ppl" in trainer.callback_metrics
    assert "train_ppl_low" not in trainer.callback_metrics


def test_resume_with_changed_ignore_index_resets_epoch_totals():
    paths = []
    run_fit(Bigram(), DATA, PerplexityCallback(), make_checkpoint_callback("on_train_batch_end", paths))
    trainer = make_trainer(PerplexityCallback(ignore_index=3))
    trainer.fit(Bigram(), make_loader(*DATA), ckpt_path=paths[0])
    x, y = (tensor[:12] for tensor in DATA)
    expected = compute_expected_metrics("train", x, y.masked_fill(y == 3, -100))
    assert_logged(trainer, expected, {"train_tokens_seen": expected["train_tokens"] + (y[:4] != -100).sum().item()})


def test_resume_without_callback_state():
    assert_logged(
        resume_from_state(None, PerplexityCallback()),
        compute_expected_metrics("train", *(tensor[:8] for tensor in DATA)),
    )


def test_state_newer_version_rejected():
    with pytest.raises(ValueError, match=r"version 5.*Upgrade ppl_metrics"):
        resume_from_state({"version": 5}, PerplexityCallback())


def test_validate_from_checkpoint_preserves_training_state():
    paths, callback = [], PerplexityCallback()
    trainer = run_fit(Bigram(), DATA, make_checkpoint_callback("on_train_batch_end", paths), callback)
    initial_state = callback.state_dict()
    assert trainer.validate(Bigram(), make_loader(*DATA), paths[0], verbose=False) == [
        approx(compute_expected_metrics("val", *DATA))
    ]
    assert callback.state_dict() == initial_state


def test_state_corrupted_rejected():
    run_fit(Bigram(), DATA, callback := PerplexityCallback(worst=1))
    state = callback.state_dict()
    invalid_states = [{key: value for key, value in state.items() if key != field} for field in state]
    invalid_states += [{**state, field: "?"} for field in ("version", "totals", "worst", "epoch_batches", "latest")]
    invalid_states += [
        {**state, "totals": {**state["totals"], "train": {"all/": row}}}
        for row in ([1.0], [1.0, -2.0], [-1.0, 2.0], [1.0, 2.0, 0.0, -3.0], ["1", "2"], None)
    ]
    for invalid_state in invalid_states:
        with pytest.raises(ValueError, match="state is corrupt"):
            callback.load_state_dict(invalid_state)
    assert callback.state_dict() == state


@pytest.mark.parametrize(("is_training", "crash_index"), [(True, 0), (True, 3), (False, 0), (False, 2)])
@pytest.mark.parametrize("epoch", [0, 1])
def test_resume_after_crash_logs_no_nan_or_partial_validation(is_training, crash_index, epoch, tmp_path):
    class CrashingBigram(Bigram):
        def raise_if_at(self, *position):
            if (self.current_epoch, *position) == (
                epoch,
                is_training,
                crash_index,
            ) and not self.trainer.sanity_checking:
                raise torch.OutOfMemoryError

        def training_step(self, batch, batch_idx):
            return self.raise_if_at(True, batch_idx) or compute_mean_loss(self, *batch)

        def validation_step(self, batch, batch_idx):
            return self.raise_if_at(False, batch_idx) or compute_mean_loss(self, *batch)

    with pytest.raises(torch.OutOfMemoryError):
        run_fit(CrashingBigram(), DATA, PerplexityCallback(), OnExceptionCheckpoint(tmp_path, "crash"), max_epochs=3)
    monitors = ModelCheckpoint(tmp_path, monitor="val_ppl"), EarlyStopping("val_ppl", patience=9)
    trainer = make_trainer(PerplexityCallback(), *monitors, logger=TensorBoardLogger(tmp_path), max_epochs=3)
    trainer.fit(Bigram(), make_loader(*DATA), make_loader(*DATA, batch_size=3), ckpt_path=tmp_path / "crash.ckpt")
    scalars = read_scalars(trainer.log_dir)
    assert all(math.isfinite(value) for _, value in scalars["train_ppl"])
    assert {value for _, value in scalars["val_tokens"]} == {compute_expected_metrics("val", *DATA)["val_tokens"]}
