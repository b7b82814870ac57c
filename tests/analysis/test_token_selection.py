"""Selection of the counted tokens, and their positions in the batch."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from ppl_metrics import PerplexityMeter, PerplexityWarning, UnsupportedStepError
from tests.support.helpers import approx, compute_reference_ce, compute_reference_nll
from tests.support.masked_losses import MASKED_LOSSES, compute_packed_loss
from tests.support.tracing import (
    PAD,
    VOCAB_SIZE,
    CausalModel,
    assert_metrics_match,
    compute_ce,
    compute_meter_metrics,
    compute_token_losses,
    make_padded_ids,
    parametrize_grad_mode,
    trace_step,
)

IDS = make_padded_ids()
X, Y = IDS[:, :-1], IDS[:, 1:]


@parametrize_grad_mode
@pytest.mark.parametrize("name", MASKED_LOSSES)
def test_token_mask_follows_loss_weights(name, mode):
    model, batch = CausalModel(), {"ids": IDS, "group": torch.arange(6) % 2}
    metrics = trace_step(
        lambda: MASKED_LOSSES[name](model(IDS[:, :-1]), IDS[:, 1:]), batch, mode, group_by="group", by_position=True
    )
    assert_metrics_match(metrics, model(X), Y)
    assert_metrics_match(metrics, model(X[1::2]), Y[1::2], suffix="/1")
    assert metrics["ce_position/1-1"] == approx(compute_reference_nll(model(X[:, 0]), Y[:, 0]).mean())


@parametrize_grad_mode
def test_token_mask_excludes_rows_dropped_after_sum(mode):
    model, keep = CausalModel(), torch.arange(6) % 2
    metrics = trace_step(lambda: ((compute_token_losses(model(X), Y) * (Y != PAD)).sum(1) * keep).sum(), IDS, mode)
    assert_metrics_match(metrics, model(X), Y, (Y != PAD) & keep.bool()[:, None])


def compute_two_means(logits, y):
    losses = compute_token_losses(logits, y)
    return losses.mean(), losses[y != PAD].mean()


UNSUPPORTED_LOSSES = {
    "no reduction": (lambda logits, y: compute_token_losses(logits, y).tolist(), "does not reduce its token losses"),
    "rows below median loss": (
        lambda logits, y: (
            (row_losses := compute_token_losses(logits, y).sum(1)) * (row_losses < row_losses.detach().median())
        ).sum(),
        "by their loss values",
    ),
    "two sums": (compute_two_means, "different tokens"),
    "prompt and answer losses both logged": (
        lambda logits, y: (
            (losses := compute_token_losses(logits, y))[y > 5].mean().item(),
            losses[y <= 5].mean().item(),
        ),
        "different tokens",
    ),
    "top-k losses": (
        lambda logits, y: compute_token_losses(logits, y).flatten().topk(9).values.mean(),
        "by their loss values",
    ),
    "floor division": (lambda logits, y: (compute_token_losses(logits, y) // 2).sum(), "has no gradient"),
    "hinge": (lambda logits, y: (compute_token_losses(logits, y) - 3).relu().mean(), "not a weighted sum"),
    "rewards": (
        lambda logits, y: (compute_token_losses(logits, y).sum(1) * torch.tensor([1.0, -1, 2, -2, 1, 1])).mean(),
        "both positive and negative token weights",
    ),
    "dropout": (lambda logits, y: F.dropout(compute_token_losses(logits, y)).mean(), "`dropout`"),
    "masked logits": (
        lambda logits, y: compute_ce(logits.masked_fill((y == PAD)[..., None], -1e9), y),
        "masks the logits of some tokens",
    ),
    "logits masked with full-shape mask": (
        lambda logits, y: compute_ce(
            torch.where((y != PAD)[..., None].repeat(1, 1, VOCAB_SIZE), logits, torch.full_like(logits, -1e18)), y
        ),
        "masks the logits of some tokens",
    ),
    "only last token logged": (lambda logits, y: compute_token_losses(logits, y)[:, -1].mean(), "Return that sum"),
    "all losses exported and subset logged": (
        lambda logits, y: ((losses := compute_token_losses(logits, y)).detach().numpy(), losses[y > 5].mean()),
        "Return that sum",
    ),
    "zeroed logits": (
        lambda logits, y: compute_ce(logits * (y != PAD).float().unsqueeze(-1), y),
        "masks the logits of some tokens",
    ),
    "masked log-probabilities": (
        lambda logits, y: F.nll_loss((logits.log_softmax(-1) * (y != PAD)[..., None]).mT, y),
        "masks the logits of some tokens",
    ),
}


@parametrize_grad_mode
@pytest.mark.parametrize("name", UNSUPPORTED_LOSSES)
def test_unsupported_loss_is_rejected(name, mode):
    model, (step, expected_message) = CausalModel(), UNSUPPORTED_LOSSES[name]
    with pytest.raises(UnsupportedStepError, match=expected_message):
        trace_step(lambda: step(model(IDS[:, :-1]), IDS[:, 1:]), IDS, mode)


NONLINEAR_LOSSES = {
    "focal": lambda logits, y: (
        (1 - (-(losses := compute_token_losses(logits, y))).exp()) ** 2 * losses * (y != PAD)
    ).sum(),
    "clamped": lambda logits, y: (compute_token_losses(logits, y).clamp(max=3) * (y != PAD)).sum(),
    "saturated preference loss": lambda logits, y: F.logsigmoid(
        (compute_token_losses(logits, y) * (y != PAD)).sum(1).diff()
    ).mean(),
}


@parametrize_grad_mode
@pytest.mark.parametrize("name", NONLINEAR_LOSSES)
def test_nonlinear_loss_requires_loss_call(name, mode):
    model = CausalModel()

    def step():
        return NONLINEAR_LOSSES[name](100 * model(IDS[:, :-1]), IDS[:, 1:])

    with pytest.raises(UnsupportedStepError, match="loss_call"):
        trace_step(step, IDS, mode)
    assert trace_step(step, IDS, mode, loss_call=0)["ce"] == approx(
        compute_reference_ce(100 * model(X), Y.masked_fill(Y == PAD, -100))
    )


def test_loss_call_still_rejects_selection_by_loss_value():
    model = CausalModel()
    with pytest.raises(UnsupportedStepError, match="by their loss values"):
        trace_step(
            lambda: ((row_losses := compute_token_losses(model(X), Y).sum(1)) * (row_losses < 30)).sum(),
            IDS,
            loss_call=0,
        )


def test_backward_identifies_loss_among_sums():
    model = CausalModel()
    assert_metrics_match(trace_step(lambda: compute_two_means(model(X), Y)[1].backward(), IDS), model(X), Y)


def test_replay_preserves_rng_state_and_tensors():
    model, meter, total = CausalModel(), PerplexityMeter(), torch.zeros(6)
    with meter.watch(IDS):
        losses = compute_token_losses(model(X), Y) * (Y != PAD)
        total += losses.detach().sum(1)
        F.dropout(losses.detach())
        losses.sum().backward()
        state, before = torch.get_rng_state(), total.clone()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(total, before)
    assert not vars(total)
    assert not vars(IDS)
    assert_metrics_match(compute_meter_metrics(meter), model(X), Y)


def test_provenance_handles_long_growing_prefix():
    model, ids = CausalModel(), torch.randint(1, VOCAB_SIZE, (2, 1500))

    def step():
        prefix, loss = ids[:, :1], 0
        for t in range(1, ids.shape[1]):
            prefix = torch.cat([prefix, ids[:, t : t + 1]], 1)
            loss = loss + F.cross_entropy(model(prefix[:, -2]), prefix[:, -1])

    assert_metrics_match(trace_step(step, ids, torch.no_grad), model(ids[:, :-1]), ids[:, 1:])


# Padding masks in the batch

ATTENTION_MASK = (IDS != PAD).long()
PADDED_BATCHES = {
    "input_ids as targets": (
        {"input_ids": IDS, "attention_mask": ATTENTION_MASK},
        lambda batch: (batch["input_ids"][:, :-1], batch["input_ids"][:, 1:]),
    ),
    "custom key": (
        {"tokens": IDS, "attention_mask": ATTENTION_MASK.bool()},
        lambda batch: (batch["tokens"][:, :-1], batch["tokens"][:, 1:]),
    ),
    "tuple batch": ((IDS, ATTENTION_MASK), lambda batch: (batch[0][:, :-1], batch[0][:, 1:])),
    "cloned labels": (
        {"input_ids": IDS, "attention_mask": ATTENTION_MASK.float(), "labels": IDS.clone()},
        lambda batch: (batch["input_ids"][:, :-1], batch["labels"][:, 1:]),
    ),
    "shifted labels": (
        {"input_ids": IDS, "attention_mask": ATTENTION_MASK, "labels": F.pad(Y, (0, 1), value=-100)},
        lambda batch: (batch["input_ids"], batch["labels"]),
    ),
    "decoder mask": (
        {
            "input_ids": X,
            "attention_mask": torch.ones_like(X),
            "labels": Y.clone(),
            "decoder_attention_mask": ATTENTION_MASK[:, 1:],
        },
        lambda batch: (batch["input_ids"], batch["labels"]),
    ),
}


@parametrize_grad_mode
@pytest.mark.parametrize("name", PADDED_BATCHES)
def test_masked_padding_is_excluded_with_one_warning(name, mode):
    model, meter, (batch, split_batch) = CausalModel(), PerplexityMeter(), PADDED_BATCHES[name]
    with pytest.warns(PerplexityWarning, match="marks as padding") as caught:
        for _ in range(20):
            with mode(), meter.watch(batch):
                x, y = split_batch(batch)
                compute_ce(model(x), y)
    assert len(caught) == 1
    assert_metrics_match(compute_meter_metrics(meter), model(X).repeat(20, 1, 1), Y.repeat(20, 1))


@pytest.mark.filterwarnings("ignore:.*marks as padding")
@pytest.mark.parametrize("pad_label", [-100, PAD])
def test_left_padding_matches_right_padding(pad_label):
    model, left = CausalModel(), pad_sequence([row[row != PAD] for row in IDS], batch_first=True, padding_side="left")
    batches = [
        {"input_ids": x, "attention_mask": x != PAD, "labels": x.masked_fill(x == PAD, pad_label)} for x in (left, IDS)
    ]
    left, right = (trace_causal_step(model, batch) for batch in batches)
    assert left == approx(right)


@pytest.mark.parametrize("batch_size", [1, 6])
@pytest.mark.parametrize("prompt_length", [0, 2])
def test_eos_with_pad_id_is_counted_when_labels_mark_padding(batch_size, prompt_length):
    model, meter = CausalModel(), PerplexityMeter()
    ids = torch.cat([IDS[-1:], IDS[1:-1], F.pad(IDS[:1, :9], (0, 1))])
    is_after_eos = torch.arange(10) > (ids != PAD).sum(1, keepdim=True)
    labels = ids.masked_fill(is_after_eos | (torch.arange(10) < prompt_length), -100)
    for x, y in zip(ids.split(batch_size), labels.split(batch_size), strict=True):
        with meter.watch({"input_ids": x, "attention_mask": x != PAD, "labels": y}):
            compute_ce(model(x)[:, :-1], y[:, 1:])
    assert_metrics_match(compute_meter_metrics(meter), model(ids[:, :-1]), labels[:, 1:], labels[:, 1:] >= 0)


def test_padding_detector_ignores_binary_input_ids():
    model, x, y = CausalModel(), torch.tensor([[1, 1, 0, 0]]), torch.tensor([[3, 4, 5, 5]])
    assert_metrics_match(trace_step(lambda: compute_ce(model(x[:, :4]), y), (x, y)), model(x), y)


def test_padding_detector_ignores_answer_and_bos_masks():
    model, ids = CausalModel(), F.pad(IDS.clamp(min=1), (1, 0), value=2)
    is_answer = torch.arange(11) >= torch.arange(1, 7)[:, None]
    for mask, labels in ((is_answer, ids.masked_fill(~is_answer, -100)), (torch.arange(11).expand(6, 11) > 0, ids + 0)):
        metrics = trace_causal_step(model, {"input_ids": ids, "mask": mask, "labels": labels})
        assert metrics == approx(trace_causal_step(model, {"input_ids": ids, "labels": labels}))


@pytest.mark.parametrize("mask_type", ["encoder mask", "inverted mask"])
def test_padding_detector_ignores_unrelated_mask(mask_type):
    model, labels = CausalModel(), torch.randint(VOCAB_SIZE, IDS.shape)
    if mask_type == "encoder mask":
        batch, x, y = {"input_ids": IDS, "attention_mask": ATTENTION_MASK, "labels": labels}, IDS, labels
        metrics = trace_step(lambda: compute_ce(model(IDS), labels), batch)
    else:
        batch, x, y = {"input_ids": IDS, "attention_mask": IDS == PAD}, X, Y.masked_fill(Y == PAD, -100)
        metrics = trace_step(lambda: compute_ce(model(IDS[:, :-1]), IDS[:, 1:], ignore_index=PAD), batch)
    assert_metrics_match(metrics, model(x), y, y >= 0)


@pytest.mark.parametrize("pad_label", [-100, PAD])
@pytest.mark.filterwarnings("ignore:.*marks as padding")
def test_shifted_labels_keep_last_token(pad_label):
    model, labels = CausalModel(), IDS.masked_fill(IDS == PAD, pad_label)
    inputs = F.pad(IDS, (1, -1), value=2)
    batch = {"decoder_input_ids": inputs, "decoder_attention_mask": ATTENTION_MASK, "labels": labels}
    assert_metrics_match(trace_step(lambda: compute_ce(model(inputs), labels), batch), model(inputs), IDS)


def test_padding_detector_ignores_source_and_eos_masks():
    model, target = CausalModel(), IDS.masked_fill(IDS == PAD, 7)
    metrics = trace_step(
        lambda: compute_ce(model(target), target),
        {"source": make_padded_ids(seed=1) * (IDS != PAD), "mask": IDS != PAD, "target": target},
    )
    assert metrics["tokens"] == target.numel()

    ids_with_eos = F.pad(IDS.clamp(min=2), (0, 1), value=1)
    metrics = trace_step(
        lambda: compute_ce(model(ids_with_eos[:, :-1]), ids_with_eos[:, 1:]),
        {"ids": ids_with_eos, "is_word": ids_with_eos != 1},
    )
    assert metrics["tokens"] == IDS.numel()


def test_positions_with_time_major_batch_without_loader():
    model, ids = CausalModel(), IDS.T.contiguous()
    expected = approx(
        trace_step(lambda: compute_ce(model(IDS[:, :-1]), IDS[:, 1:], ignore_index=PAD), IDS, **SEQUENCE_OPTIONS)
    )
    assert (
        trace_step(lambda: compute_ce(model(ids[:-1]), ids[1:], ignore_index=PAD), ids, **SEQUENCE_OPTIONS) == expected
    )
    x, y = ids[:-1].clone(), ids[1:].clone()
    assert (
        trace_step(lambda: compute_ce(model(x), y, ignore_index=PAD), (x, y, ATTENTION_MASK.sum(1)), **SEQUENCE_OPTIONS)
        == expected
    )


def test_eos_overwriting_first_padding_is_counted():
    model = CausalModel()
    eos_indices = (IDS != PAD).sum(1, keepdim=True).clamp(max=9)
    metrics = trace_step(
        lambda: compute_ce(model(IDS[:, :-1]), IDS.scatter(1, eos_indices, 7)[:, 1:], ignore_index=PAD),
        {"input_ids": IDS, "attention_mask": ATTENTION_MASK},
    )
    assert_metrics_match(metrics, model(X), IDS.scatter(1, eos_indices, 7)[:, 1:])


# Sequence boundaries

DOCUMENTS = [row[row != PAD] for row in IDS]
SEQUENCE_OPTIONS = {"interval": 0.95, "by_position": True}


def trace_causal_step(model, batch, **options):
    return trace_step(
        lambda: compute_ce(model(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]),
        batch,
        **SEQUENCE_OPTIONS,
        **options,
    )


@pytest.mark.parametrize("boundaries", ["position_ids", "cu_seq_lens_q"])
@pytest.mark.parametrize("labels", ["documents", "tokens"])
def test_packed_documents_match_padded_rows(boundaries, labels):
    model, domains = CausalModel(), torch.arange(6) % 3
    padded_batch = {"input_ids": IDS, "labels": IDS.masked_fill(IDS == PAD, -100), "domain": domains}
    ids, lengths = torch.cat(DOCUMENTS)[None], torch.tensor([len(document) for document in DOCUMENTS])
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    packed_batch = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100)}
    packed_batch[boundaries] = positions if boundaries == "position_ids" else F.pad(lengths.cumsum(0), (1, 0)).int()
    packed_batch["domain"] = domains.tolist() if labels == "documents" else domains.repeat_interleave(lengths)[None]
    assert trace_causal_step(model, packed_batch, group_by="domain") == approx(
        trace_causal_step(model, padded_batch, group_by="domain")
    )
    with pytest.raises(UnsupportedStepError, match=r"per document \(6\)"):
        trace_causal_step(model, packed_batch, group_by=lambda batch: ["a", "b"])


def test_per_token_group_labels_split_sequences():
    model, roles = CausalModel(), (torch.arange(10) >= 3).long().expand(6, 10)
    metrics = trace_causal_step(
        model, {"input_ids": IDS, "labels": IDS.masked_fill(IDS == PAD, -100), "role": roles}, group_by="role"
    )
    expected = trace_causal_step(
        model, {"input_ids": IDS, "labels": IDS.masked_fill((IDS == PAD) | (roles == 0), -100)}
    )
    assert [metrics[f"{key}/1"] for key in ("ppl", "ppl_low", "tokens")] == approx(
        [expected[key] for key in ("ppl", "ppl_low", "tokens")]
    )


def test_positions_with_other_sample_shapes():
    model, meter = CausalModel(), PerplexityMeter(**SEQUENCE_OPTIONS)

    def step(ids):
        return compute_ce(model(ids[:, :-1]), ids[:, 1:], ignore_index=PAD)

    expected = approx(trace_step(lambda: step(IDS), IDS, **SEQUENCE_OPTIONS))
    x, y = X.reshape(6, 3, 3), Y.reshape(6, 3, 3)
    assert trace_step(lambda: compute_ce(model(x), y, ignore_index=PAD), (x, y), **SEQUENCE_OPTIONS) == expected
    values = IDS.float()

    def run_quantized_step():
        return step((values.view(-1, 1) - torch.arange(VOCAB_SIZE)).abs().argmin(1).view(6, -1))

    assert trace_step(run_quantized_step, values, **SEQUENCE_OPTIONS) == expected
    prompt, answer = IDS[:, :2].clone(), IDS[:, 2:].clone()
    assert trace_step(lambda: step(torch.cat([prompt, answer], 1)), (prompt, answer), **SEQUENCE_OPTIONS) == expected
    assert (
        trace_step(lambda: step(pad_sequence(DOCUMENTS, batch_first=True)), DOCUMENTS, **SEQUENCE_OPTIONS) == expected
    )
    loader = DataLoader([IDS], 1, collate_fn=lambda items: items[0])
    with meter.watch(batch := next(iter(loader)), loader, 0):
        step(batch)
    assert compute_meter_metrics(meter) == expected
    meter.reset()
    with meter.watch(batch := next(iter(loader := DataLoader([IDS], 1))), loader, 0):
        step(batch.squeeze(0))
    assert compute_meter_metrics(meter) == expected


def test_positions_with_appended_eos():
    model, meter, loader = CausalModel(), PerplexityMeter(**SEQUENCE_OPTIONS), DataLoader(IDS, 6)
    with meter.watch(batch := next(iter(loader)), loader, 0):
        ids = pad_sequence([torch.cat([row[row != PAD], torch.tensor([7])]) for row in batch], batch_first=True)
        compute_ce(model(ids[:, :-1]), ids[:, 1:], ignore_index=PAD)
    ids = ids.clone()
    assert compute_meter_metrics(meter) == approx(
        trace_step(lambda: compute_ce(model(ids[:, :-1]), ids[:, 1:], ignore_index=PAD), ids, **SEQUENCE_OPTIONS)
    )


def test_concatenated_rows_are_separate_sequences():
    model, pair = CausalModel(), (IDS, make_padded_ids(seed=1))

    def step(batch):
        ids = torch.cat(batch) if batch is pair else batch
        return compute_ce(model(ids[:, :-1]), ids[:, 1:], ignore_index=PAD)

    concatenated, options = (
        torch.cat(pair),
        {"group_by": lambda _: ["chosen"] * 6 + ["rejected"] * 6, **SEQUENCE_OPTIONS},
    )
    assert trace_step(lambda: step(pair), pair, **options) == approx(
        trace_step(lambda: step(concatenated), concatenated, **options)
    )


def test_positions_are_independent_of_packing_order():
    model, ids = CausalModel(), make_padded_ids(rows=8).flip(0).view(4, 2, 10)

    def step(loss):
        return loss(model(ids.flatten(0, 1)[:, :-1]), ids.flatten(0, 1)[:, 1:])

    expected = trace_step(
        lambda: step(lambda logits, y: compute_ce(logits, y, ignore_index=PAD)), ids, by_position=True
    )
    assert trace_step(lambda: step(compute_packed_loss), ids, by_position=True) == approx(expected)


@pytest.mark.filterwarnings("ignore:.*marks as padding")
@pytest.mark.parametrize("pads_target", [False, True])
def test_untraced_step_matches_targets_by_value(pads_target):
    model, meter = CausalModel(), PerplexityMeter(**SEQUENCE_OPTIONS)
    batch = {"input_ids": IDS, "attention_mask": ATTENTION_MASK, "position_ids": torch.arange(10).expand(6, 10) % 5}
    with meter.watch(batch, is_traced_step=False) as step:
        target = F.pad(Y, (0, 1), value=-100) if pads_target else Y.clone()
        step.outputs = {"logits": model(IDS if pads_target else X), "target": target}
    assert compute_meter_metrics(meter) == approx(
        trace_step(lambda: compute_ce(model(IDS[:, :-1]), IDS[:, 1:]), batch, **SEQUENCE_OPTIONS)
    )


def test_group_by_rejects_untraced_row_reordering():
    model, batch = CausalModel(), {"values": IDS.float(), "group": torch.arange(6)}

    def step():
        ids = (batch["values"][torch.tensor([1, 0, 2, 3, 4, 5])][..., None] - torch.arange(VOCAB_SIZE)).abs().argmin(-1)
        return compute_ce(model(ids[:, :-1]), ids[:, 1:], ignore_index=PAD)

    with pytest.raises(UnsupportedStepError, match="reorders its rows"):
        trace_step(step, batch, group_by="group")
