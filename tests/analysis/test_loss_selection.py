"""Selection of the language-modeling loss among the loss calls of a step."""

import contextlib
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ppl_metrics import PerplexityMeter, UnsupportedStepError
from tests.support.mixed_losses import MIXED_LOSSES, compute_student_loss
from tests.support.models import Bigram, make_loader, make_trainer
from tests.support.tracing import (
    PAD,
    VOCAB_SIZE,
    CausalModel,
    ModelCollection,
    assert_metrics_match,
    compute_ce,
    compute_meter_metrics,
    compute_token_losses,
    make_padded_ids,
    parametrize_grad_mode,
    trace_step,
)

IDS = make_padded_ids(rows=40)
X, Y = IDS[:, :-1], IDS[:, 1:]


def split_inputs_and_targets(ids):
    return ids[:, :-1], ids[:, 1:]


@parametrize_grad_mode
@pytest.mark.parametrize("name", MIXED_LOSSES)
def test_selection_uses_student_loss(name, mode):
    models = ModelCollection()
    assert_metrics_match(
        trace_step(lambda: MIXED_LOSSES[name](models, *split_inputs_and_targets(IDS)), IDS, mode), models.student(X), Y
    )


def compute_adaptive_softmax_loss(models, x, y):
    logits, is_rare = models.student(x), y >= 8
    return compute_ce(logits[..., :9], y.clamp(max=8)) + compute_ce(logits[..., 8:][is_rare], y[is_rare] - 8)


UNSUPPORTED_STEPS = {
    "no loss call": (lambda models, x, y: models.student(x).sum(), "no loss call"),
    "teacher only": (
        lambda models, x, y: F.mse_loss(models.student(x), models.teacher(x, y)[0]),
        "do not come from a module that is being trained",
    ),
    "sampled softmax only": (
        lambda models, x, y: compute_ce(models.student(x)[..., :6], torch.zeros_like(y)),
        "indices, not data",
    ),
    "classifier only": (
        lambda models, x, y: compute_ce(models.tags(models.student(x).mean(1)), x[:, 0] % 5),
        "may be a classifier",
    ),
    "token classifier with untraced loss": (
        lambda models, x, y: models.student(x).sum() + compute_ce(models.tags(models.student(x)), y % 5),
        "classifier",
    ),
    "token classifier": (
        lambda models, x, y: compute_student_loss(models, x, y) + compute_ce(models.tags(models.student(x)), y % 5),
        "but found 2",
    ),
    "token classifier with more classes": (
        lambda models, x, y: compute_student_loss(models, x, y) + compute_ce(models.wide(models.student(x)), y * 4),
        "but found 2",
    ),
    "teacher with activation input": (
        lambda models, x, y: F.mse_loss(
            models.student(x), models.teacher(x, y, memory=models.small(x[:, :1] % 12).mean().detach())[0]
        ),
        "do not come from a module that is being trained",
    ),
    "teacher logits from batch": (
        lambda models, x, y: (
            F.mse_loss(models.student(x), teacher_logits := F.one_hot(x, VOCAB_SIZE).float())
            + compute_ce(teacher_logits, y)
        ),
        "do not come from a module that is being trained",
    ),
    "multi-token prediction in one call": (
        lambda models, x, y: compute_ce(torch.stack([models.student(x[:, :-1])] * 2, 2), y.unfold(1, 2, 1)),
        "more than once",
    ),
    "mixture": (
        lambda models, x, y: (
            -torch.logaddexp(-compute_token_losses(models.student(x), y), models.tags(models.student(x))[..., 0]).mean()
        ),
        "not a weighted sum",
    ),
    "adaptive softmax": (compute_adaptive_softmax_loss, "but found 2"),
    "two codebooks": (
        lambda models, x, y: compute_student_loss(models, x, y) + compute_ce(models.small(x % 12), y % 12),
        "but found 2",
    ),
    "two forward passes": (
        lambda models, x, y: (
            compute_student_loss(models, x, y) + compute_ce(2 * models.student(x), y, ignore_index=PAD)
        ),
        "but found 2",
    ),
    "functionalize": (
        lambda models, x, y: torch.func.functionalize(compute_ce)(models.student(x), y),
        "inside a `torch.func` transform",
    ),
    "vmap": (lambda models, x, y: torch.vmap(F.cross_entropy)(models.student(x), y).mean(), "Tracing the step raised"),
    "unnormalized nll_loss input": (
        lambda models, x, y: F.nll_loss(0.8 * models.student(x).log_softmax(-1).mT, y),
        "log-probabilities of its targets, but found",
    ),
}


@parametrize_grad_mode
@pytest.mark.parametrize("name", UNSUPPORTED_STEPS)
def test_unsupported_step_leaves_meter_unchanged(name, mode):
    models, meter, (step, expected_message) = ModelCollection(), PerplexityMeter(), UNSUPPORTED_STEPS[name]
    meter.update(models.student(X), Y, Y != PAD)
    with pytest.raises(UnsupportedStepError, match=expected_message), mode(), meter.watch(IDS):
        step(models, *split_inputs_and_targets(IDS))
    assert_metrics_match(compute_meter_metrics(meter), models.student(X), Y)


def test_selection_excludes_teacher_run_under_no_grad():
    models = ModelCollection()

    def step(has_student_loss):
        x, y = split_inputs_and_targets(IDS)
        with torch.no_grad():
            teacher_logits, _ = models.unflagged(x, y)
        return compute_student_loss(models, x, y) if has_student_loss else F.mse_loss(models.student(x), teacher_logits)

    assert_metrics_match(trace_step(lambda: step(True), IDS), models.student(X), Y)
    with pytest.raises(UnsupportedStepError, match="do not come from a module that is being trained"):
        trace_step(lambda: step(False), IDS)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("has_student_loss", [False, True])
def test_validation_reuses_teacher_detected_in_training(has_student_loss, is_compiled):
    def step(module, ids):
        x, y = split_inputs_and_targets(ids)
        with torch.no_grad():
            teacher_logits, _ = module.models.unflagged(x, y)
        return (
            compute_student_loss(module.models, x, y)
            if has_student_loss
            else F.mse_loss(module.models.student(x), teacher_logits)
        )

    torch.compiler.reset()
    module, trainer = Bigram(torch.compile(step, backend="aot_eager") if is_compiled else step), make_trainer()
    module.models = ModelCollection()
    with warnings.catch_warnings(record=True) as caught, contextlib.suppress(ValueError):
        warnings.simplefilter("always")
        trainer.fit(module, make_loader(IDS), make_loader(IDS))
    if has_student_loss and not is_compiled:
        assert_metrics_match(
            {key[4:]: value.item() for key, value in trainer.callback_metrics.items()}, module.models.student(X), Y
        )
        assert not [warning for warning in caught if "Perplexity" in str(warning.message)]
    else:
        assert "val_ppl" not in trainer.callback_metrics


def test_selection_rejects_ambiguous_teacher():
    module = Bigram(
        lambda self, ids: F.mse_loss(
            self.models.student(ids[:, :-1]), self.models.unflagged(*split_inputs_and_targets(ids))[0]
        )
    )
    module.models = ModelCollection()
    with pytest.raises(UnsupportedStepError, match="may be a teacher's"):
        make_trainer().validate(module, make_loader(IDS))


@parametrize_grad_mode
def test_selection_accepts_frozen_non_teacher_modules(mode):
    models = ModelCollection()
    # The step runs no trainable module.
    assert_metrics_match(
        trace_step(lambda: models.teacher(*split_inputs_and_targets(IDS)), IDS, mode), models.teacher(X), Y
    )
    head = nn.Linear(VOCAB_SIZE, VOCAB_SIZE).requires_grad_(False)
    metrics = trace_step(lambda: compute_ce(head(models.student(IDS[:, :-1])), IDS[:, 1:], ignore_index=PAD), IDS, mode)
    assert_metrics_match(metrics, head(models.student(X)), Y)


@parametrize_grad_mode
def test_selection_accepts_one_target_per_sample(mode):
    models = ModelCollection()
    metrics = trace_step(
        lambda: compute_ce(models.student(IDS[:, 0]), IDS[:, 1]) + models.student.weight.square().mean(), IDS, mode
    )
    assert_metrics_match(metrics, models.student(X[:, 0]), Y[:, 0])


def test_selection_accepts_padded_vocabulary():
    embedding, head = nn.Embedding(1024, 8), nn.Linear(8, 1020)
    metrics = trace_step(
        lambda: compute_ce(head(embedding(IDS[:, :-1])), IDS[:, 1:], ignore_index=PAD) + embedding.weight.mean(), IDS
    )
    assert_metrics_match(metrics, head(embedding(X)), Y)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([CausalModel(), CausalModel()])

    def forward(self, ids):
        chunks = [
            (rows[:, :-offset], rows[:, offset:], head)
            for rows in ids.chunk(4)
            for offset, head in enumerate(self.heads, 1)
        ]
        return sum(head(x, labels=y)[1] for x, y, head in chunks)


@parametrize_grad_mode
def test_loss_call_indexes_listed_candidates(mode):
    model = TwoHeads()
    with pytest.raises(UnsupportedStepError, match="loss_call") as error_info:
        trace_step(lambda: model(IDS), IDS, mode)
    candidates = re.findall(
        r"(\d): 4 calls to F.cross_entropy at \S*tracing.py:\d+ in `(.*)`, (\d+) targets over 24", str(error_info.value)
    )
    assert candidates == [(str(n), f"heads.{n}", str((IDS[:, 1 + n :] != PAD).sum().item())) for n in (0, 1)]
    for index, head in enumerate(model.heads):
        metrics = trace_step(lambda: model(IDS), IDS, mode, loss_call=index)
        assert_metrics_match(metrics, head(IDS[:, : -1 - index]), IDS[:, 1 + index :])
    with pytest.raises(UnsupportedStepError, match=r"less than 2, .* but got 2"):
        trace_step(lambda: model(IDS), IDS, mode, loss_call=2)


def test_selection_ignores_logged_subset_of_loss():
    models = ModelCollection()

    def step():
        x, y = split_inputs_and_targets(IDS)
        compute_ce(models.student(x[:5]), y[:5], ignore_index=PAD).item()
        compute_student_loss(models, x, y).backward()

    assert_metrics_match(trace_step(step, IDS), models.student(X), Y)


def test_meter_rejects_changed_num_classes():
    models, meter = ModelCollection(), PerplexityMeter()
    with meter.watch(IDS):
        compute_student_loss(models, *split_inputs_and_targets(IDS))
    with pytest.raises(UnsupportedStepError, match="over 24 classes, as in earlier steps"), meter.watch(IDS):
        compute_ce(models.tags(models.student(X)), Y % 5)


class BlockStack(nn.Module):
    """Computes a loss after each block, and catches the exception of a block that raises."""

    def __init__(self, should_fail):
        super().__init__()
        self.embedding, self.blocks = (
            nn.Embedding(VOCAB_SIZE, VOCAB_SIZE),
            nn.ModuleList(nn.Linear(VOCAB_SIZE, VOCAB_SIZE) for _ in range(3)),
        )
        self.should_fail = should_fail

    def forward(self, ids):
        loss = 0
        for rows, block in zip(ids.chunk(3), self.blocks, strict=True):
            hidden = self.embedding(rows[:, :-1])
            try:
                block(hidden[..., :3] if self.should_fail else hidden)
            except RuntimeError:
                hidden = hidden + 0
            loss = loss + compute_ce(hidden, rows[:, 1:], ignore_index=PAD)
        return loss


@pytest.mark.parametrize("should_fail", [False, True])
def test_tracing_records_calls_between_blocks(should_fail):
    model = BlockStack(should_fail)
    assert_metrics_match(trace_step(lambda: model(IDS), IDS), model.embedding(X), Y)


@pytest.mark.parametrize("layout", ["class axis 1", "flat", "nll_loss"])
def test_metrics_match_float64_for_large_vocabulary(layout):
    logits = -1.2 * torch.arange(1.0, 50258).log() + 2 * torch.randn(2, 16, 50257)
    target = torch.multinomial(logits.softmax(-1).flatten(0, 1), 1).view(2, 16)
    steps = {
        "class axis 1": lambda: F.cross_entropy(logits.mT.contiguous(), target),
        "flat": lambda: compute_ce(logits, target),
        "nll_loss": lambda: F.nll_loss(logits.mT.log_softmax(1), target),
    }
    assert_metrics_match(trace_step(steps[layout], target), logits, target, target >= 0)


@parametrize_grad_mode
def test_16_bit_log_probs_are_scored_from_logits(mode):
    logits = 3 * torch.randn(40, 10, VOCAB_SIZE).bfloat16()

    def step():
        log_probs = [logits[:, t].log_softmax(-1) for t in range(10)]
        return F.nll_loss(
            torch.stack(log_probs, 1)[:, :-1].reshape(-1, VOCAB_SIZE).float(), IDS[:, 1:].flatten(), ignore_index=PAD
        )

    assert_metrics_match(trace_step(step, IDS, mode), logits[:, :-1], Y)


class LogSoftmaxHead(nn.Module):
    def forward(self, logits):
        return logits.log_softmax(-1).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("location", ["compiled code", "paused module"])
def test_16_bit_log_probs_with_untraced_logits_are_rejected(location, dtype):
    torch.compiler.reset()
    logits, head = 3 * torch.randn(40, 9, VOCAB_SIZE).to(dtype), nn.Sequential(LogSoftmaxHead(), LogSoftmaxHead())
    head[1].forward = lambda log_probs: log_probs
    head = torch.compile(head, backend="aot_eager") if location == "compiled code" else head

    def run_step():
        return trace_step(lambda: F.nll_loss(head(logits).mT, IDS[:, 1:], ignore_index=PAD), IDS)

    if dtype == torch.float32:
        assert_metrics_match(run_step(), logits, Y)
    else:
        with pytest.raises(UnsupportedStepError, match=r"16-bit.*logits.float\(\)"):
            run_step()


def test_selection_rejects_probability_input():
    models = ModelCollection()
    with pytest.raises(UnsupportedStepError, match="found probabilities"):
        trace_step(lambda: compute_ce(models.student(X).softmax(-1), Y, ignore_index=PAD), IDS)


def test_selection_rejects_logged_loss_when_ema_loss_is_returned():
    models, meter = ModelCollection(), PerplexityMeter()

    def step():
        with torch.no_grad(), meter.watch(IDS, model=models) as traced_step:
            compute_ce(models.student(X), Y, ignore_index=PAD).item()
            traced_step.outputs = compute_ce(models.teacher(X), Y, ignore_index=PAD)

    with pytest.raises(UnsupportedStepError, match="two models produced such logits"):
        step()
