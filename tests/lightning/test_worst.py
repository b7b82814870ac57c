"""The `worst` option: the ranking of sequences, and its table in TensorBoard."""

import html
import logging
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.utilities import CombinedLoader
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.data import DataLoader

from ppl_metrics import PerplexityCallback
from ppl_metrics.aggregation.totals import WorstSequence
from ppl_metrics.lightning.outliers import OutlierDetector
from tests.support.events import get_suppressed_exception_types, load_plugin_events, read_tables
from tests.support.helpers import approx
from tests.support.models import (
    Bigram,
    CombinedBatchBigram,
    compute_expected_nll,
    make_data_with_corrupt_sample,
    make_loader,
    make_logit_table,
    make_tokens,
    make_trainer,
    sum_sub_batch_losses,
)
from tests.support.prompts import collate_answers


def test_worst_ranks_corrupt_sample_first(tmp_path):
    x, y = make_data_with_corrupt_sample(10_000, 6_543)
    callback = PerplexityCallback(worst=3, group_by=lambda batch: "web")
    trainer = make_trainer(callback, logger=TensorBoardLogger(tmp_path), val_check_interval=5, limit_val_batches=2)
    trainer.fit(Bigram(), make_loader(x, y, batch_size=500), make_loader(x, y, batch_size=500))
    mean_nll = compute_expected_nll(x, y).mean(1)
    assert callback.worst("train")[0][:8] == (13, 0, 13, 43, "web", 6, approx(mean_nll[6_543]), y[6_543].tolist())
    expected_row = f"| 13 | 0 | 13 | 43 | web | 6 | {mean_nll[6_543]:.3f} |"
    assert read_tables(trainer.log_dir, "train_worst")[-1].splitlines()[2].startswith(expected_row)
    assert len(read_tables(trainer.log_dir, "val_worst")) == 4
    assert all(sequence["target"] is None for sequence in callback.state_dict()["worst"])


def test_worst_reports_dataloader_name(tmp_path):
    loaders = {
        "a": make_loader(*make_data_with_corrupt_sample(8, [])),
        "b": make_loader(*make_data_with_corrupt_sample(8, 6)),
    }
    callback = PerplexityCallback(worst=1)
    trainer = make_trainer(callback, logger=TensorBoardLogger(tmp_path))
    trainer.fit(CombinedBatchBigram(sum_sub_batch_losses), CombinedLoader(loaders))
    make_trainer(callback).validate(Bigram(), loaders, verbose=False)
    for stage in ("train", "val"):
        assert [(sequence.loader, sequence.batch_idx, sequence.row) for sequence in callback.worst(stage)] == [
            ("b", 1, 2)
        ]
    assert "| 1 | 0 | b | 1 | 2 |" in read_tables(trainer.log_dir, "train_worst")[0]


@pytest.mark.parametrize(
    "word", ["<script>alert(1)</script>", "**a** | `b` _c_ [d](e) ![f](g)", "&lt;\n# h\\", "日本語"]
)
def test_table_escapes_text_and_highlights_worst_token(word, tmp_path):
    x, y = make_data_with_corrupt_sample(1, [])
    y[0, 3] = make_logit_table()[x[0, 3]].argmin()
    worst_token_id = y[0, 3].item()
    callback = PerplexityCallback(
        worst=1, decode=lambda ids: "".join("?" if i == worst_token_id else word for i in ids), group_by=lambda _: word
    )
    trainer = make_trainer(callback, logger=TensorBoardLogger(tmp_path))
    trainer.validate(Bigram(), make_loader(x, y), verbose=False)
    rendered_html = markdown_to_safe_html(read_tables(trainer.log_dir, "val_worst")[0])
    assert set(re.findall(r"<(\w+)", rendered_html)) - {"br", "p"} == {
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "strong",
    }
    assert "<strong>?</strong>" in rendered_html
    cells = [html.unescape(re.sub("</?strong>|<br>", "", cell)) for cell in re.findall("<td>(.*)</td>", rendered_html)]
    escaped_word = word.replace("\n", "\\n")
    assert (cells[4], cells[-1]) == (
        escaped_word,
        "".join("?" if i == worst_token_id else escaped_word for i in y[0].tolist()),
    )


def test_table_truncates_text_and_tolerates_decode_error(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, logger="ppl_metrics")
    data = make_tokens(2, 5000)
    for decode, max_line_length in ((lambda ids: "word " * len(ids), 1600), (lambda ids: 1 / 0, 80)):
        trainer = make_trainer(PerplexityCallback(worst=2, decode=decode), logger=TensorBoardLogger(tmp_path))
        trainer.validate(Bigram(), make_loader(*data), verbose=False)
        lines = read_tables(trainer.log_dir, "val_worst")[0].splitlines()
        assert len(lines) == 6
        assert max_line_length / 4 < max(map(len, lines)) < max_line_length
    assert get_suppressed_exception_types(caplog) == {ZeroDivisionError}


class FixedLossBigram(Bigram):
    """Every token's NLL equals its sample's `loss` field, so a test can specify the loss curve."""

    def training_step(self, batch, batch_idx):
        logits = torch.stack([torch.zeros_like(batch["loss"]), batch["loss"].expm1().log()], 1)
        return F.cross_entropy(logits[..., None].expand(-1, -1, 3) + 0 * self.table.weight.sum(), batch["ids"])


def generate_decaying_loss_samples(steps=200):
    """Yield 4 samples per step with exponentially decaying loss, and one outlier at step 130."""
    for index in range(4 * steps):
        loss = 2.6 if index == 4 * 130 + 2 else 0.03 + 4.27 * math.exp(-(index // 4) / 20) + 0.01 * (index % 4)
        yield {
            "loss": np.float32(loss),
            "ids": torch.zeros(3).long(),
            "file": f"shard-{index // 100}.jsonl:{index % 100}",
        }


def test_worst_late_outlier_logged_at_next_logging_step(tmp_path):
    callback = PerplexityCallback(worst=3, sample_id="file")
    trainer = make_trainer(callback, logger=TensorBoardLogger(tmp_path), log_every_n_steps=10)
    trainer.fit(FixedLossBigram(), DataLoader(list(generate_decaying_loss_samples()), 4))
    worst = callback.worst("train")[0]
    assert (worst.sample_id, worst.step, worst.nll) == ("shard-5.jsonl:22", 130, approx(2.6))
    assert worst.baseline < 0.1

    events = load_plugin_events(trainer.log_dir).Tensors("train_worst/text_summary")
    tables_by_step = dict(
        zip([event.step for event in events], read_tables(trainer.log_dir, "train_worst"), strict=True)
    )
    assert (
        len({text.partition("\n\n")[0] for text in tables_by_step.values()}) == len(tables_by_step) <= 10
    )  # of 20 logging steps
    table, caption, *_ = tables_by_step[139].split("\n\n")
    header, _, *rows = table.splitlines()
    assert header.endswith("| loss (nats) | baseline loss (nats) |")
    assert (header.split(" | ")[0], rows[0].split(" | ")[0], len(rows)) == ("| sample", "| shard-5.jsonl:22", 3)
    assert caption == "The worst sequences of the logging window that ends at step 139."


def test_worst_names_each_milder_shard_by_next_logging_step(tmp_path):
    log_every_n_steps = 20
    losses = 1 + np.random.default_rng(0).gamma(2, 0.1, (325, 4)).astype(np.float32)  # [steps, rows]
    for step, excess in ((100, 6), (200, 4), (300, 2)):
        losses[step : step + 10] += excess
    batches = [
        {"loss": torch.from_numpy(row), "ids": torch.zeros(4, 3).long(), "file": [f"shard-{step // 10}:"] * 4}
        for step, row in enumerate(losses)
    ]
    trainer = make_trainer(
        PerplexityCallback(worst=3, sample_id="file"),
        logger=TensorBoardLogger(tmp_path),
        log_every_n_steps=log_every_n_steps,
    )
    trainer.fit(FixedLossBigram(), iter(batches))
    steps = [event.step for event in load_plugin_events(trainer.log_dir).Tensors("train_worst/text_summary")]
    tables = read_tables(trainer.log_dir, "train_worst")
    for step in (100, 200, 300):
        assert f"shard-{step // 10}:" in tables[steps.index(step + log_every_n_steps - 1)]
        assert f"shard-{step // 10}:" in tables[-1]
    assert len(tables) <= 12


@pytest.mark.parametrize("window_steps", [1, 10, 50, 100])
def test_outlier_detector_selects_each_milder_shard(window_steps):
    excesses = np.random.default_rng(0).gamma(2, 0.1, 400)
    for step, excess in ((100, 6), (200, 4), (300, 2)):
        excesses[step : step + 30] += excess * 0.9 ** np.arange(30)  # the baseline adapts to a shard
    detector, selected_steps = OutlierDetector(), []
    for start in range(0, 400, window_steps):
        step = start + int(excesses[start : start + window_steps].argmax())
        if detector.add_window(WorstSequence(step, 0, 0, 0, None, 1, excesses[step], None, None)):
            selected_steps.append(start)
    assert {100, 200, 300} <= set(selected_steps)
    assert len(selected_steps) <= 12


@pytest.mark.parametrize(("window_steps", "max_count"), [(1, 150), (50, 15)])
def test_outlier_detector_selects_few_windows_of_clean_data(window_steps, max_count):
    detector, excesses = (
        OutlierDetector(),
        np.random.default_rng(0).gumbel(1, 0.3, 1000 if window_steps > 1 else 20_000),
    )
    sequences = [WorstSequence(i * window_steps, 0, 0, 0, None, 1, nll, None, None) for i, nll in enumerate(excesses)]
    assert 1 <= sum(map(detector.add_window, sequences)) <= max_count
    assert detector.add_window(sequences[-1]._replace(step=10**6, nll=math.nan))


def test_worst_ranking_continues_after_resume():
    rows, callback = list(generate_decaying_loss_samples()), PerplexityCallback(worst=1, sample_id="file")
    trainer = make_trainer(callback, max_steps=130)
    trainer.fit(FixedLossBigram(), DataLoader(rows, 4))
    trainer.save_checkpoint("run.ckpt")
    rows_with_outlier_batch = [row | {"loss": np.float32(2.6)} for row in rows[520:524]] + rows[524:]
    make_trainer(callback, max_steps=135, max_epochs=2).fit(
        FixedLossBigram(), DataLoader(rows_with_outlier_batch + rows, 4), ckpt_path="run.ckpt"
    )
    assert callback.worst("train")[0].sample_id == "shard-5.jsonl:20"


def test_table_separates_prompt_and_answer(tmp_path):
    class Module(Bigram):
        def validation_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch["input_ids"][:, :-1]).mT, batch["labels"][:, 1:])

    words = ["", "yes", "no", "<b>is</b>", "Lima", "in", "Peru", "?"]
    callback = PerplexityCallback(worst=1, decode=lambda ids: " ".join(words[token_id] for token_id in ids))
    trainer = make_trainer(callback, logger=TensorBoardLogger(tmp_path))
    batches = DataLoader(
        [torch.tensor([3, 4, 5, 6, 7, 2])], collate_fn=lambda samples: collate_answers(samples, "right")[0]
    )
    trainer.validate(Module(), batches, verbose=False)
    rendered_html = markdown_to_safe_html(read_tables(trainer.log_dir, "val_worst")[0])
    prompt, answer = re.findall("<td>(.*)</td>", rendered_html)[-2:]
    assert "<" not in prompt
    assert (html.unescape(prompt), answer) == ("<b>is</b> Lima in Peru ?", "<strong>no</strong>")
