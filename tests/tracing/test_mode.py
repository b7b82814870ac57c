"""Tracing unmodified modules under a Trainer gives exact metrics in every precision, with no side effects."""

import copy
import pickle
import signal

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.demos import lstm, transformer
from torch import nn
from torch.overrides import _get_current_function_mode_stack as get_mode_stack
from torch.utils.checkpoint import checkpoint

from ppl_metrics import PerplexityCallback
from ppl_metrics.lightning.internals import MethodPatch
from tests.support.bigram_steps import SUPPORTED_STEPS, compute_unreduced_loss
from tests.support.helpers import approx, compute_reference_ppl, measure_peak_growth_mb
from tests.support.models import (
    Bigram,
    assert_logged,
    compute_expected_metrics,
    compute_mean_loss,
    compute_non_token_loss,
    make_loader,
    make_logit_table,
    make_tokens,
    make_trainer,
    run_fit,
)
from tests.support.tracing import compute_ce

DATA = make_tokens(10)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", SUPPORTED_STEPS)
def test_supported_step_matches_reference(name, precision):
    trainer = run_fit(Bigram(SUPPORTED_STEPS[name]), DATA, precision=precision)
    assert_logged(trainer, compute_expected_metrics("train", *DATA), compute_expected_metrics("val", *DATA))


@pytest.mark.parametrize("name", SUPPORTED_STEPS)
def test_supported_step_by_group_and_position(name):
    groups = torch.arange(10) % 3
    callback = PerplexityCallback(group_by=2, by_position=True)
    (logged,) = make_trainer(callback).test(
        Bigram(SUPPORTED_STEPS[name]), make_loader(*DATA, groups, batch_size=6), verbose=False
    )
    assert_logged(
        logged,
        *(
            compute_expected_metrics("test", *(tensor[groups == group] for tensor in DATA), f"/{group}")
            for group in range(3)
        ),
    )
    assert logged["test_ce_position/2-3"] == approx(
        compute_expected_metrics("", *(tensor[:, 1:3] for tensor in DATA))["_ce"]
    )


def test_callback_ignore_index_excludes_additional_targets():
    trainer = run_fit(Bigram(), DATA, PerplexityCallback(ignore_index=4))
    assert_logged(trainer, compute_expected_metrics("train", DATA[0], DATA[1].masked_fill(DATA[1] == 4, -100)))


class OpaqueSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.sum()


@pytest.mark.parametrize(
    ("step", "hint"),
    [(compute_non_token_loss, '"nll": loss_per_token'), (lambda m, x, y: OpaqueSum.apply(m(x)), '"mean_nll": loss')],
)
def test_step_without_loss_call_rejected_with_hint(step, hint):
    with pytest.raises(
        ValueError, match=f"`training_step` is unsupported. The step made no loss call.*{hint}"
    ) as exc_info:
        run_fit(Bigram(step), DATA)
    assert str(exc_info.value).count("Return") == 1
    assert_no_hooks_or_modes()


def test_returned_loss_determines_counted_tokens():
    def step(module, x, y):
        nll = compute_unreduced_loss(module, x, y)
        module.log("with padding", nll.mean())
        return nll[y != -100].mean()

    assert_logged(
        run_fit(Bigram(step), DATA), compute_expected_metrics("train", *DATA), compute_expected_metrics("val", *DATA)
    )


def test_logged_loss_captured_without_embedding():
    def step(module, logits, y):
        module.log("loss", compute_ce(logits, y), on_epoch=True)

    (logged,) = make_trainer().validate(Bigram(step), make_loader(make_logit_table()[DATA[0]], DATA[1]), verbose=False)
    assert_logged(logged, compute_expected_metrics("val", *DATA))


def test_skipped_batch_is_not_counted():
    class Module(Bigram):
        def training_step(self, batch, batch_idx):
            loss = compute_mean_loss(self, *batch) if batch_idx else None
            return loss if batch_idx == 2 else None

    with pytest.warns(UserWarning, match="returned `None`"):
        assert_logged(run_fit(Module(), DATA), compute_expected_metrics("train", *(tensor[8:] for tensor in DATA)))


def test_manual_optimization_skips_step_without_backward():
    class Module(Bigram):
        def training_step(self, batch, batch_idx):
            if batch_idx:
                self.manual_backward(self.step(self, *batch))

    module = Module()
    module.automatic_optimization, module.test_step = False, None
    assert_logged(run_fit(module, DATA), compute_expected_metrics("train", *(tensor[4:] for tensor in DATA)))
    module.step = compute_non_token_loss
    with pytest.raises(ValueError, match=r"`training_step` is unsupported\. The step made no loss call"):
        run_fit(module, DATA, limit_val_batches=0)


def test_loss_call_in_hook_is_ignored():
    hook_callback = LambdaCallback(on_train_batch_start=lambda t, m, batch, i: compute_ce(m(batch[0]) * 2, batch[1]))
    assert_logged(
        run_fit(Bigram(), DATA, PerplexityCallback(), hook_callback), compute_expected_metrics("train", *DATA)
    )


@pytest.mark.parametrize("manual", [False, True])
def test_lbfgs_counts_first_evaluation(manual):
    class Module(Bigram):
        def training_step(self, batch, batch_idx):
            def closure():
                self.zero_grad()
                loss = compute_mean_loss(self, *batch)
                self.manual_backward(loss)
                return loss

            if not manual:
                return compute_mean_loss(self, *batch)
            self.optimizers().step(closure=closure)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=4)

    module = Module()
    module.automatic_optimization = not manual
    callback = PerplexityCallback(loss_call=0 if manual else None)
    assert_logged(
        run_fit(module, DATA, callback, limit_train_batches=1),
        compute_expected_metrics("train", *(tensor[:4] for tensor in DATA)),
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_manual_optimization_with_checkpointed_chunks(reentrant):
    class Module(Bigram):
        def training_step(self, batch, batch_idx):
            for x, y in zip(*(tensor.split(2, 1) for tensor in batch), strict=True):
                self.manual_backward(
                    checkpoint(lambda a, b: compute_ce(a, b, reduction="sum"), self(x), y, use_reentrant=reentrant)
                )
                self.optimizers().step()

    module = Module()
    module.automatic_optimization = False
    assert_logged(run_fit(module, DATA), compute_expected_metrics("train", *DATA))


class Encoder(Bigram):
    def __init__(self, step=compute_mean_loss, bare_layer=False):
        super().__init__(step, lr=0.1)
        torch.manual_seed(1)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = layer if bare_layer else nn.TransformerEncoder(layer, 2)
        self.table, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)

    def forward(self, x):
        return self.head(self.encoder(self.table(x), src_key_padding_mask=(torch.arange(6) > 3).expand(len(x), 6)))


def assert_no_hooks_or_modes(module=None):
    assert not get_mode_stack()
    assert not nn.modules.module._global_forward_hooks
    assert not nn.modules.module._global_forward_pre_hooks
    for submodule in module.modules() if module else ():
        assert not any(
            (submodule._forward_hooks, submodule._forward_pre_hooks, submodule._forward_pre_hooks_with_kwargs)
        )
        assert not any(isinstance(value, MethodPatch) for value in vars(submodule).values())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_is_bit_identical(precision):
    traced, baseline = Encoder(), Encoder()
    callback = PerplexityCallback(interval=0.9, by_position=True)
    for module, callback in ((traced, callback), (baseline, LambdaCallback())):  # noqa: B020
        torch.manual_seed(2)
        run_fit(
            module, DATA, callback, max_epochs=2, precision=precision, limit_val_batches=1.0 * (precision == "32-true")
        )
    torch.testing.assert_close(traced.state_dict(), baseline.state_dict(), rtol=0, atol=0)
    assert_no_hooks_or_modes(traced)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("bare_layer", [False, True])
def test_transformer_encoder_keeps_fast_path(bare_layer):
    callbacks = PerplexityCallback(), PerplexityCallback(prefix="b")
    with torch.profiler.profile() as profile:
        make_trainer(*callbacks).validate(Encoder(bare_layer=bare_layer), make_loader(*DATA), verbose=False)
    fast_path_count = sum(event.name == "aten::_transformer_encoder_layer_fwd" for event in profile.events())
    assert fast_path_count == (3 if bare_layer else 6)


def test_tracing_pauses_in_blocks_without_ids_from_first_step():
    mode_counts, module = [], Bigram(lambda m, x, y: compute_ce(m.blocks[1](m.blocks[0](m(x))), y))
    module.blocks = nn.ModuleList([nn.Identity(), nn.Identity()])
    for submodule in (module.table, *module.blocks):
        submodule.register_forward_pre_hook(lambda *args: mode_counts.append(len(get_mode_stack())))
    assert make_trainer().validate(module, make_loader(*DATA), verbose=False) == [
        approx(compute_expected_metrics("val", *DATA))
    ]
    assert mode_counts == [1, 0, 0] * 3


def test_mode_stack_preserves_other_modes():
    class PassthroughMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    def step(module, x, y):
        with torch.device("cpu"), PassthroughMode() as other:
            logits = module(x)
            assert get_mode_stack()[-1] is other
        return compute_ce(logits, y)

    assert_logged(run_fit(Bigram(step), DATA), compute_expected_metrics("train", *DATA))
    assert_no_hooks_or_modes()


def compute_loss_and_copy_module(module, x, y):
    loss = compute_mean_loss(module, x, y)
    for module_copy in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in module_copy.modules())
    return loss


def test_module_copy_during_step_has_no_hooks():
    module = Bigram(compute_loss_and_copy_module)
    module.callback = PerplexityCallback()
    assert_logged(run_fit(module, DATA, module.callback), compute_expected_metrics("train", *DATA))


@pytest.mark.parametrize(("error", "expected_error"), [(KeyError, KeyError), (KeyboardInterrupt, SystemExit)])
@pytest.mark.parametrize("failing_batch_idx", [0, 1])
def test_hooks_removed_after_exception(error, expected_error, failing_batch_idx):
    class FailingLayer(nn.Identity):
        call_count = 0

        def forward(self, x):
            self.call_count += 1
            if self.call_count > failing_batch_idx:
                raise error
            return x

    module, handler = Bigram(), signal.getsignal(signal.SIGINT)
    module.table = nn.Sequential(module.table, FailingLayer())
    with pytest.raises(expected_error):
        run_fit(module, DATA, num_sanity_val_steps=0)
    signal.signal(signal.SIGINT, handler)  # Lightning leaves Ctrl-C ignored
    assert_no_hooks_or_modes(module)


def test_peak_memory_overhead_below_one_percent():
    setup = """
from tests.support.models import *
def train(callback, samples):
    module = Bigram(lambda m, x, y: F.cross_entropy(m(x).flatten(0, 1), y.flatten(), label_smoothing=0.1))
    module.table = nn.Embedding(11, 50000)
    make_trainer(callback).fit(module, make_loader(*torch.randint(11, (2, 2 * samples, 64)), batch_size=samples))
train(PerplexityCallback(), 1)
"""
    traced, baseline = (
        measure_peak_growth_mb(setup, f"train({callback}, 16)")
        for callback in ("PerplexityCallback()", "pl.Callback()")
    )
    # Without tracing, the step allocates three tensors of the logits' size. Linux sometimes reports a lower peak.
    logits_mb = 16 * 64 * 50000 * 4 / 2**20
    assert traced < 1.01 * max(baseline, 3 * logits_mb)


@pytest.mark.parametrize("demo", [transformer.LightningTransformer, lstm.LightningLSTM])
def test_lightning_demo_module_matches_reference(demo, monkeypatch):
    monkeypatch.setattr(demo, "prepare_data", lambda self: None)  # avoids downloading a dataset
    module, outputs = demo(vocab_size=11), []
    module.model.decoder.register_forward_hook(lambda m, args, out: outputs.append(out.detach()))
    x, y = torch.randint(11, (2, 8, 6))
    trainer = make_trainer()
    trainer.fit(module, make_loader(x, y))
    assert_logged(trainer, {"train_ppl": compute_reference_ppl(torch.cat(outputs), y), "train_tokens": 48})
