"""A run that completes without the callback also completes with it, with the same results."""

import contextlib
import copy
import gc
import itertools
import logging
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from pytorch_lightning.loggers.logger import DummyLogger
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ppl_metrics import PerplexityCallback, PerplexityMeter, PerplexityWarning, UnsupportedStepError
from ppl_metrics.aggregation import batch_totals
from ppl_metrics.tracing.tracer import Tracer
from tests.support.events import get_suppressed_exception_types
from tests.support.helpers import approx, compute_reference_nll, measure_peak_growth_mb, run_python
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    compute_non_token_loss,
    make_loader,
    make_tokens,
    make_trainer,
    read_scalars,
    return_logits,
    run_fit,
)

DATA = make_tokens(16)
DATA_WITHOUT_THIRD_BATCH = [torch.cat([tensor[:8], tensor[12:]]) for tensor in DATA]


class ThirdBatchBigram(Bigram):
    """Runs `third_step` for the batch at index 2, and `step` for all other batches."""

    def __init__(self, third_step, step=compute_mean_loss):
        super().__init__(step)
        self.third_step = third_step

    def training_step(self, batch, batch_idx):
        return (self.third_step if batch_idx == 2 else self.step)(self, *batch[:2])

    validation_step = training_step


def return_logits_and_mask(module, x, y):
    return {**return_logits(module, x, y), "mask": y != -100}


def fit_and_capture_warnings(module, *callbacks, **options):
    """Run `fit`, and return the Trainer and the messages of the package's warnings."""
    trainer = make_trainer(*callbacks, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, make_loader(*DATA), make_loader(*DATA))
    # The package's warnings are also identified by text, so that one with the wrong category fails the test.
    caught = [
        warning for warning in caught if warning.category is PerplexityWarning or "Perplexity" in str(warning.message)
    ]
    assert all(warning.category is PerplexityWarning for warning in caught)
    return trainer, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("third_step", "step", "options", "reason"),
    [
        (compute_non_token_loss, compute_mean_loss, {}, "no loss call"),
        (
            lambda m, x, y: compute_mean_loss(m, x, y) + F.cross_entropy(2 * m(x).mT, x),
            compute_mean_loss,
            {},
            "one token-level loss in the step, but found 2",
        ),
        (
            lambda m, x, y: {**return_logits_and_mask(m, x, y), "target": y + 200},
            return_logits_and_mask,
            {},
            "outside the vocabulary",
        ),
        (
            lambda m, x, y: {"loss": compute_mean_loss(m, x, y)},
            return_logits_and_mask,
            {},
            "as earlier steps did, but found none",
        ),
        (
            lambda m, x, y: {"loss": compute_mean_loss(m, x, y)},
            return_logits,
            {"extract": lambda out, _: {**out, "_": out["logits"]}},
            "KeyError",
        ),
    ],
)
def test_unsupported_batch_excluded_counted_and_reported_once(third_step, step, options, reason):
    trainer, messages = fit_and_capture_warnings(
        ThirdBatchBigram(third_step, step), PerplexityCallback(**options), max_epochs=2
    )
    for stage in ("train", "val"):
        assert_logged(
            trainer, compute_expected_metrics(stage, *DATA_WITHOUT_THIRD_BATCH), {f"{stage}_unread_batches": 1}
        )
    assert [reason in message and "batch 2 (step" in message for message in messages] == [True, True]


@pytest.mark.parametrize(("owner", "name"), [(Tracer, "record"), (Tracer, "__init__"), (batch_totals, "_compute_sums")])
def test_internal_error_excludes_one_batch(owner, name, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, logger="ppl_metrics")

    def inject_error(trainer, module, batch, index):
        monkeypatch.setattr(owner, name, None) if index == 2 else monkeypatch.undo()

    trainer, messages = fit_and_capture_warnings(
        Bigram(), PerplexityCallback(), LambdaCallback(on_train_batch_start=inject_error)
    )
    assert_logged(trainer, compute_expected_metrics("train", *DATA_WITHOUT_THIRD_BATCH), {"train_unread_batches": 1})
    assert len(messages) == 1
    assert TypeError in get_suppressed_exception_types(caplog)


@pytest.mark.parametrize(
    "skipping_step", [lambda m, x, y: 0 * m(x).sum(), lambda m, x, y: 0 * m(x).sum() if m.training else None]
)
@pytest.mark.parametrize("step", [compute_mean_loss, return_logits])
def test_zero_or_none_loss_skipped_without_warning(skipping_step, step):
    trainer, messages = fit_and_capture_warnings(ThirdBatchBigram(skipping_step, step))
    assert_logged(
        trainer,
        compute_expected_metrics("train", *DATA_WITHOUT_THIRD_BATCH),
        compute_expected_metrics("val", *DATA_WITHOUT_THIRD_BATCH),
    )
    assert not messages
    assert not [key for key in trainer.callback_metrics if "unread" in key]


@pytest.mark.parametrize("generate", [lambda m, x: m(x).argmax(-1).tolist(), lambda m, x: None])
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_unsupported_validation_step_warns_once(generate, sanity_steps):
    module = Bigram(lambda m, x, y: compute_mean_loss(m, x, y) if m.training else generate(m, x))
    trainer, messages = fit_and_capture_warnings(module, max_epochs=2, num_sanity_val_steps=sanity_steps)
    assert_logged(trainer, compute_expected_metrics("train", *DATA))
    assert not [key for key in trainer.callback_metrics if key.startswith("val")]
    (message,) = messages
    assert "`val_ppl` will not be logged, because `validation_step` is unsupported." in message
    assert "no loss. To exclude this stage, pass `stages=('train', 'test')`" in message


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (compute_non_token_loss, {}),
        (compute_mean_loss, {"group_by": "domain"}),
        (
            lambda m, x, y: (compute_mean_loss if m.training else compute_non_token_loss)(m, x, y),
            {"stages": ["train", "val"]},
        ),
        (lambda m, x, y: (compute_mean_loss if m.training else compute_non_token_loss)(m, x, y), {"stages": ["val"]}),
        (lambda m, x, y: (compute_non_token_loss if m.training else compute_mean_loss)(m, x, y), {"stages": ["train"]}),
    ],
)
def test_rejection_precedes_first_optimizer_step(step, options):
    module, trainer = Bigram(step, lr=1.0), make_trainer(PerplexityCallback(**options))
    with pytest.raises(UnsupportedStepError, match="PerplexityCallback cannot"):
        trainer.fit(module, make_loader(*DATA), make_loader(*DATA))
    assert trainer.global_step == 0
    assert torch.equal(module.table.weight, Bigram().table.weight)


def test_unsupported_step_after_resume_only_warns():
    trainer = run_fit(Bigram(), DATA)
    trainer.save_checkpoint("run.ckpt")
    resumed = make_trainer(max_epochs=2)
    with pytest.warns(PerplexityWarning, match="no loss call"):
        resumed.fit(Bigram(compute_non_token_loss), make_loader(*DATA), ckpt_path="run.ckpt")
    assert resumed.global_step == 8


def test_validate_rejects_unsupported_step():
    for module in (ThirdBatchBigram(compute_non_token_loss), Bigram(lambda m, x, y: None)):
        with pytest.raises(UnsupportedStepError, match=r"`validation_step` is unsupported.*made no loss call"):
            make_trainer().validate(module, make_loader(*DATA))


def test_failed_option_omits_only_its_keys(tmp_path):
    data, callback = make_tokens(1200), PerplexityCallback(group_by=2, interval=0.9)
    trainer = make_trainer(callback, logger=TensorBoardLogger(tmp_path), log_every_n_steps=12, max_epochs=2)
    with pytest.warns(PerplexityWarning, match="more than 1,000 groups") as caught:
        trainer.fit(Bigram(), make_loader(*data, torch.arange(1200), batch_size=100))
    assert sum("groups" in str(warning.message) for warning in caught) == 1
    assert_logged(trainer, compute_expected_metrics("train", *data))
    assert "train_ppl_low" in trainer.callback_metrics
    assert not [key for key in read_scalars(trainer.log_dir) if "/" in key]


class SelfLoggingBigram(Bigram):
    def __init__(self, logging_site):
        super().__init__(self.log_in_step if logging_site == "step" else compute_mean_loss)
        self.logging_site = logging_site

    @staticmethod
    def log_in_step(module, x, y):
        module.log("train_ppl" if module.training else "val_ppl", 7.0, on_step=module.training, on_epoch=True)
        return compute_mean_loss(module, x, y)

    def on_train_epoch_end(self):
        if self.logging_site == "epoch" or (self.logging_site == "second epoch" and self.current_epoch):
            self.log("train_ppl", 7.0)

    def on_validation_epoch_end(self):
        if self.logging_site == "epoch" or (self.logging_site == "second epoch" and self.current_epoch):
            self.log("val_ppl", 7.0)


@pytest.mark.parametrize("logging_site", ["step", "epoch", "second epoch"])
def test_module_logged_keys_preserved(logging_site, tmp_path):
    monitor = ModelCheckpoint(monitor="val_ppl")
    options = {"logger": TensorBoardLogger(tmp_path), "max_epochs": 3, "log_every_n_steps": 1}
    trainer, messages = fit_and_capture_warnings(
        SelfLoggingBigram(logging_site), PerplexityCallback(), monitor, **options
    )
    scalars, user_keys = (
        read_scalars(trainer.log_dir),
        ["val_ppl", "train_ppl_step" if logging_site == "step" else "train_ppl"],
    )
    for key in user_keys:
        assert {value for _, value in scalars[key][logging_site == "second epoch" :]} == {7.0}
        assert sum(f"`{key}` itself" in message for message in messages) == 1
    expected = compute_expected_metrics("", *DATA)["_ppl"]
    assert_logged(trainer, {"val_ppl": 7, "train_ppl": 7, "val_ppl_exact": expected, "train_ppl_exact": expected})
    assert scalars["val_ppl_exact"][-1][1] == approx(expected)
    assert monitor.best_model_score == 7


def test_module_copyable_in_epoch_end_hook():
    def copy_module(trainer, module):
        for module_copy in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert module_copy.on_train_epoch_end() is None

    trainer, messages = fit_and_capture_warnings(
        Bigram(), PerplexityCallback(), LambdaCallback(on_train_epoch_end=copy_module)
    )
    assert_logged(trainer, compute_expected_metrics("train", *DATA))
    assert not messages


def test_mlflow_group_keys_stay_distinct(tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    names = ["C", "C++", "C#", "日本語", "中文", "a/..", "", "x" * 300]
    rows = DataLoader([(*row, names[index % 8]) for index, row in enumerate(zip(*DATA, strict=True))], 8)
    loggers = [MLFlowLogger(save_dir=str(tmp_path / "mlflow")), TensorBoardLogger(tmp_path)]
    trainer = make_trainer(PerplexityCallback(group_by=2, by_position=True), logger=loggers, log_every_n_steps=2)
    trainer.fit(Bigram(), rows, rows)
    stored = loggers[0].experiment.get_run(loggers[0].run_id).data.metrics
    for base_key in ("val_ppl", "train_ppl", "train_ppl_step"):
        group_values = sorted(value for key, value in stored.items() if key.startswith(f"{base_key}."))
        assert group_values == approx(
            sorted(compute_expected_metrics("", *(tensor[index::8] for tensor in DATA))["_ppl"] for index in range(8))
        )
    assert "val_ppl/C++" in trainer.callback_metrics.keys() & read_scalars(loggers[1].log_dir).keys()
    assert "log_metrics" not in vars(loggers[0])


def apply_modified_softsign(values):
    """A modified copy of `F.softsign` that still dispatches to `__torch_function__` as the original."""
    if has_torch_function((values,)):
        return handle_torch_function(F.softsign, (values,), values)
    return 1 * values


def test_modified_copy_of_torch_function_runs():
    module = Bigram(lambda m, x, y: F.cross_entropy(apply_modified_softsign(m(x)).mT, y))
    assert_logged(run_fit(module, DATA), compute_expected_metrics("train", *DATA))


class ModelWithLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = Bigram().table

    def forward(self, x, y):
        return F.cross_entropy(self.table(x[:, 1:]).mT, y[:, 1:])


EXPORTERS = {
    "export": lambda model, *batch: torch.export.export(model, batch).graph,
    "symbolic trace": lambda model, *batch: torch.fx.symbolic_trace(model).graph,
}


@pytest.mark.parametrize("name", EXPORTERS)
def test_exported_graph_unchanged(name):
    graph_sizes = []

    def step(module, x, y):
        if not module.training:
            graph_sizes.append(len(str(EXPORTERS[name](ModelWithLoss(), x, y)).splitlines()))
        return compute_mean_loss(module, x, y)

    for callback in (LambdaCallback(), PerplexityCallback()):
        trainer = run_fit(Bigram(step), DATA, callback, num_sanity_val_steps=0, limit_val_batches=1)
    assert graph_sizes[0] == graph_sizes[1]
    assert_logged(
        trainer,
        compute_expected_metrics("train", *DATA),
        compute_expected_metrics("val", *(tensor[:3] for tensor in DATA)),
    )


def test_sampling_after_loss_retains_no_memory():
    setup = """
from tests.support.tracing import *
model, ids = CausalModel(), make_padded_ids()
def step(token_count):
    model(ids[:, :-1], ids[:, 1:])
    text = ids
    for _ in range(token_count):
        scores = torch.randn(6, 50257).bfloat16().log_softmax(-1)
        probabilities, order = scores.float().exp().sort(descending=True)
        token = order.gather(-1, torch.multinomial(probabilities, 1))
        text = torch.cat([text, token], 1)
        scores.gather(-1, token)
trace_step(lambda: step(2), ids, torch.no_grad)
"""
    # Retaining the tensors would take 6 MB per sampled token.
    assert measure_peak_growth_mb(setup, "trace_step(lambda: step(100), ids, torch.no_grad)") < 30


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_overwritten_logits_rejected(library):
    class InPlaceLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, target):
            loss = torch.tensor(compute_reference_nll(logits, target).sum())
            logits.detach().numpy().fill(0) if library == "numpy" else logits.data.zero_()
            return loss

    def step(module, x, y):
        logits = module(x)
        return {"loss": InPlaceLoss.apply(logits.flatten(0, 1), y.flatten()), "logits": logits, "target": y}

    with pytest.raises(UnsupportedStepError, match="overwritten"):
        run_fit(Bigram(step), DATA)


def test_unsupported_stage_stays_excluded_after_one_supported_batch():
    trainer, messages = fit_and_capture_warnings(
        ThirdBatchBigram(
            compute_mean_loss, lambda m, x, y: (compute_non_token_loss if m.training else compute_mean_loss)(m, x, y)
        )
    )
    assert [key for key in trainer.callback_metrics if key.endswith("ppl")] == ["val_ppl"]
    assert len(messages) == 1


def test_watch_false_installs_no_tracing():
    def step(module, x, y):
        assert not torch.overrides._get_current_function_mode_stack()
        assert not torch.nn.modules.module._global_forward_pre_hooks
        assert not vars(y)
        return return_logits(module, x, y)

    data, callback = (*DATA, torch.arange(16) % 2), PerplexityCallback(watch=False, group_by=2, by_position=True)
    trainer = run_fit(Bigram(step), data, callback)
    assert_logged(
        trainer,
        compute_expected_metrics("train", *DATA),
        compute_expected_metrics("val", *(tensor[1::2] for tensor in DATA), "/1"),
    )
    with pytest.raises(UnsupportedStepError, match="`watch=False` traces no loss call"):
        run_fit(Bigram(), DATA, PerplexityCallback(watch=False))


@pytest.mark.parametrize("error", [NotImplementedError, TypeError])
def test_sampler_with_raising_len(error):
    class InfiniteSampler(torch.utils.data.Sampler):
        def __iter__(self):
            return itertools.cycle(range(16))

        def __len__(self):
            raise error

    trainer = make_trainer(max_steps=4)
    trainer.fit(Bigram(), make_loader(*DATA, sampler=InfiniteSampler()))
    assert_logged(trainer, compute_expected_metrics("train", *DATA))


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end", "on_train_epoch_end"])
@pytest.mark.parametrize("method_name", ["fit", "validate"])
def test_callback_shared_with_nested_trainer(hook, method_name):
    callback, module = PerplexityCallback(worst=1), Bigram()
    setattr(
        module,
        hook,
        lambda *_: getattr(make_trainer(callback), method_name)(Bigram(), make_loader(*make_tokens(5, seed=1))),
    )
    trainer = run_fit(module, DATA, callback, max_epochs=2)
    tokens_seen = 2 * (DATA[1] != -100).sum().item()
    assert_logged(
        trainer,
        compute_expected_metrics("train", *DATA),
        compute_expected_metrics("val", *DATA),
        {"train_tokens_seen": tokens_seen},
    )
    assert callback.state_dict()["totals"]["run"]["all/"][1] == tokens_seen


HOOKS = ["setup", "on_train_batch_start", "on_before_backward", "on_train_batch_end", "on_validation_epoch_end"]


@pytest.mark.parametrize("hook", [*HOOKS, "on_train_epoch_end", "warning as error"])
def test_patches_removed_after_exception(hook, tmp_path):
    def raise_error(trainer, *args, **kwargs):
        if not trainer.sanity_checking:
            raise KeyError

    failing_callback = LambdaCallback() if hook == "warning as error" else LambdaCallback(**{hook: raise_error})
    module, loggers = ThirdBatchBigram(compute_non_token_loss), [TensorBoardLogger(tmp_path), CSVLogger(tmp_path)]
    trainer = make_trainer(PerplexityCallback(), failing_callback, logger=loggers, log_every_n_steps=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if hook == "warning as error" else "ignore", category=PerplexityWarning)
        filters = list(warnings.filters)
        with pytest.raises((KeyError, PerplexityWarning)):
            trainer.fit(module, make_loader(*DATA), make_loader(*DATA))
        assert not [entry for entry in warnings.filters if entry not in filters and "torch" in str(entry[1])]
    for owner in (module, trainer.strategy, *loggers):
        assert not [value for value in vars(owner).values() if "ppl_metrics" in type(value).__module__]
    assert not torch.overrides._get_current_function_mode_stack()
    assert make_trainer(LambdaCallback()).validate(module, make_loader(*DATA), verbose=False) == [{}]


def test_global_hook_warning_suppressed_only_during_step():
    module = Bigram()
    module.table = torch.compile(module.table, backend="eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        assert_logged(run_fit(module, DATA), compute_expected_metrics("train", *DATA))
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None), pytest.raises(UserWarning):
            module(DATA[0])


def test_distinct_errors_warn_separately(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, logger="ppl_metrics")

    class DiskFullLogger(DummyLogger):
        def log_metrics(self, metrics, step=None):
            if "train_ppl_step" in metrics and step > 4:
                raise OSError("disk full")

    module, callback = Bigram(), PerplexityCallback(sequences_dir=tmp_path / "file")
    module.on_train_start = (tmp_path / "file").touch  # the path is valid at setup
    loggers = [DiskFullLogger(), TensorBoardLogger(tmp_path)]
    _, messages = fit_and_capture_warnings(module, callback, logger=loggers, log_every_n_steps=1, max_epochs=2)
    assert ["disk full" in message for message in messages] == [False, True]
    assert len(read_scalars(loggers[1].log_dir)["train_ppl_step"]) == 8
    assert get_suppressed_exception_types(caplog) == {FileExistsError, OSError}


SPECIAL_GROUP_NAMES = [
    "a\nb",
    "a\rb",
    "a\0b",
    "\ud800",
    "\udc80",
    "[/b]",
    "[ /]",
    '"a,b"',
    "日本語",
    "../..",
    " ",
    "%s{}",
]


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_loggers_accept_special_group_names(locale):
    script = f"""
import csv
from tests.support.models import *
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
names = {SPECIAL_GROUP_NAMES!a}
rows = DataLoader([(*row, name) for *row, name in zip(*make_tokens(len(names)), names)], 4)
loggers = [CSVLogger(".", flush_logs_every_n_steps=1), TensorBoardLogger(".")]
trainer = make_trainer(PerplexityCallback(group_by=2, worst=20), logger=loggers, log_every_n_steps=1)
trainer.fit(Bigram(), rows, rows)
trainer.validate(Bigram(), rows, verbose={locale != "C"})
with open(loggers[0].log_dir + "/metrics.csv", newline="") as file:
    for keys in (next(csv.reader(file)), read_scalars(loggers[1].log_dir)):
        assert sum(key.startswith("val_ppl/") for key in keys) == len(names)
"""
    run_python("-W", "error:PerplexityCallback", "-c", script, LC_ALL=locale, PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")


# Side effects of tracing


class MixtureOfExperts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(11, 4)

    def forward(self, hidden, ids):
        weights = self.router(hidden).flatten(0, 1).softmax(-1)
        router_weights = weights[torch.arange(len(weights)), weights.argmax(-1)]
        token_id_weights = weights[torch.arange(len(weights)), ids.flatten() % 4]
        return hidden * (router_weights + token_id_weights).view(*ids.shape, 1)


def test_checkpointed_mixture_of_experts_weights_unchanged():
    weights = []
    for callback in (LambdaCallback(), PerplexityCallback()):
        torch.manual_seed(0)
        module = Bigram(lambda m, x, y: F.cross_entropy(checkpoint(m.experts, m(x), x, use_reentrant=False).mT, y), 0.1)
        module.experts = MixtureOfExperts()
        trainer = run_fit(module, DATA, callback)
        weights.append(module.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert_logged(trainer, {"train_tokens": (DATA[1] != -100).sum().item()})


def test_compiled_function_stays_within_recompile_limit():
    torch.compiler.reset()
    limit, compiled_identity = (
        torch._dynamo.config.recompile_limit,
        torch.compile(lambda x: 1 * x, backend="eager", fullgraph=True, dynamic=False),
    )

    class Block(torch.nn.Module):
        def forward(self, hidden):
            return compiled_identity(hidden)

    module = Bigram(lambda m, x, y: F.cross_entropy(compiled_identity(m.blocks(m(x))).mT, y))
    module.blocks = torch.nn.Sequential(Block(), Block())
    batches = [make_tokens(2, length) for length in range(2, 2 + limit)]
    trainer = make_trainer()
    trainer.fit(module, DataLoader(batches, None))
    assert_logged(
        trainer, compute_expected_metrics("train", *(torch.cat(column, 1) for column in zip(*batches, strict=True)))
    )
    assert torch._dynamo.config.recompile_limit == limit


@pytest.mark.parametrize("step_raises", [False, True])
@pytest.mark.parametrize("normalize", [F.softmax, F.log_softmax])
def test_tracer_retains_no_activations(normalize, step_raises):
    storage_refs, module, meter = [], Bigram(), PerplexityMeter(stage="train")
    gc.disable()
    try:
        with contextlib.suppress(KeyError), meter.watch(DATA):
            scores = module(DATA[0]).masked_fill(DATA[0][..., None] == 3, -9.0)
            storage_refs.append(StorageWeakRef(scores.untyped_storage()))
            weights = normalize(scores, -1)
            del scores
            assert storage_refs[0].expired()
            logits = weights.bfloat16()
            storage_refs.append(StorageWeakRef(logits.untyped_storage()))
            log_probs = logits.log_softmax(-1)
            F.nll_loss(log_probs.mT, DATA[1])
            torch.vmap(F.cross_entropy)(logits, DATA[1])  # raises an exception inside the tracer, which suppresses it
            del logits
            if step_raises:
                raise KeyError
        assert all(storage.expired() for storage in storage_refs)
    finally:
        gc.enable()


class TracingStateDataset(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield len(torch.overrides._get_current_function_mode_stack()) + len(
            torch.nn.modules.module._global_forward_hooks
        )


@pytest.mark.skipif(sys.platform != "linux", reason="Requires the fork start method.")
def test_forked_worker_not_traced():
    with PerplexityMeter().watch(DATA):
        assert list(DataLoader(TracingStateDataset(), None, num_workers=1, multiprocessing_context="fork")) == [0]
        compute_mean_loss(Bigram(), *DATA)


def test_threads_trace_same_model_and_batch_concurrently():
    barrier, module = threading.Barrier(2, timeout=20), Bigram()
    module.table = torch.nn.Sequential(module.table, torch.nn.Identity(), torch.nn.Identity())
    for layer in module.table:
        layer.register_forward_hook(lambda *_: [barrier.wait()].clear())

    def evaluate_rows(rows):
        meter = PerplexityMeter(by_position=True)
        with meter.watch(DATA):
            compute_mean_loss(module, *(tensor[rows] for tensor in DATA))
        return {f"val_{key}": value for key, value in meter.compute().items()}

    halves = slice(8), slice(8, 16)
    with ThreadPoolExecutor(2) as pool:
        for rows, logged in zip(halves, pool.map(evaluate_rows, halves), strict=True):
            assert_logged(logged, compute_expected_metrics("val", *(tensor[rows] for tensor in DATA)))
