"""Train a small byte-level Transformer on a stream with one corrupt shard, and identify that shard.

It runs offline, on the CPU, in about a minute. The LightningModule does not use ppl_metrics: the callback in `main` is
the only addition.
"""

import argparse
import importlib
import inspect
import itertools
import random
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from ppl_metrics import PerplexityCallback

CONTEXT_LENGTH = 63  # bytes
BATCH_SIZE = 32
SHARD_SIZE = 64  # samples
SOURCE_MODULES = ("argparse", "ast", "dataclasses", "difflib", "inspect", "logging", "tarfile")


class ByteTransformer(pl.LightningModule):
    def __init__(self, hidden_size: int = 96, layer_count: int = 2, learning_rate: float = 6e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.bytes = nn.Embedding(256, hidden_size)
        self.positions = nn.Parameter(torch.randn(CONTEXT_LENGTH, hidden_size))
        layer = nn.TransformerEncoderLayer(
            hidden_size, 4, 4 * hidden_size, dropout=0.0, batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(layer, layer_count, nn.LayerNorm(hidden_size), enable_nested_tensor=False)
        self.head = nn.Linear(hidden_size, 256)

    def forward(self, inputs: Tensor) -> Tensor:
        causal_mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT_LENGTH, inputs.device)
        return self.head(self.blocks(self.bytes(inputs) + self.positions, causal_mask, is_causal=True))

    def training_step(self, batch: dict, batch_idx: int) -> Tensor:
        ids = batch["ids"]
        return F.cross_entropy(self(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    validation_step = training_step

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.learning_rate)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class ShardStream(IterableDataset):
    """An infinite stream that interleaves the domains. Each sample has a name of the form "shard:line"."""

    def __init__(self, windows: dict[str, Tensor], corrupt_shard: str) -> None:
        self.windows = windows
        self.corrupt_shard = corrupt_shard

    def __iter__(self) -> Iterator[dict]:
        for shard_index, line_index in (
            (shard_index, line_index) for shard_index in itertools.count() for line_index in range(SHARD_SIZE)
        ):
            for domain, windows in self.windows.items():
                shard = format_shard_name(domain, shard_index)
                ids = random.choice(windows)
                if shard == self.corrupt_shard:
                    ids = (ids + 1) % 256  # Simulate data that was encoded with a different tokenizer.
                yield {"ids": ids, "domain": domain, "name": f"{shard}:{line_index}"}


def format_shard_name(domain: str, shard_index: int) -> str:
    return f"{domain}-{shard_index:04}"


def load_texts(path: Path | None) -> dict[str, str]:
    if path is None:
        sources = [inspect.getsource(importlib.import_module(name)) for name in SOURCE_MODULES]
        return {"prose": "\n\n".join(topics.values()), "python": "\n\n".join(sources)}
    try:
        return {"text": path.read_text(encoding="utf-8-sig")}
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")


def make_windows(text: str) -> Tensor:
    """Return [windows, CONTEXT_LENGTH + 1] bytes, without duplicate paragraphs that would leak into validation."""
    paragraphs = dict.fromkeys(paragraph.strip("\n") for paragraph in re.split(r"\n\s*\n", text))
    data = bytearray("\n\n".join(paragraphs).encode())
    if len(data) < 20 * CONTEXT_LENGTH:
        sys.exit(f"The text has {len(data)} bytes after deduplication, but needs at least {20 * CONTEXT_LENGTH}.")
    return torch.frombuffer(data, dtype=torch.uint8).long().unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH)


def decode_bytes(ids: list[int]) -> str:
    return bytes(ids).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file in any language (default: Python's manual and source)")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--log-dir", type=Path, default=Path("lightning_logs"))
    args = parser.parse_args()
    sys.stdout.reconfigure(errors="replace")  # Lightning's progress bar prints non-ASCII characters.

    pl.seed_everything(0)
    train_windows = {}
    val_samples = []
    for domain, text in load_texts(args.text).items():
        windows = make_windows(text)
        is_held_out = torch.arange(len(windows)) % 10 == 0
        train_windows[domain] = windows[~is_held_out]
        held_out = windows[is_held_out][: args.steps]  # Limit the validation time of short runs.
        val_samples += [
            {"ids": ids, "domain": domain, "name": f"{domain}-val:{index}"} for index, ids in enumerate(held_out)
        ]
    shards_per_domain = args.steps * BATCH_SIZE // (SHARD_SIZE * len(train_windows))
    corrupt_shard = format_shard_name(next(iter(train_windows)), shards_per_domain * 3 // 5)

    callback = PerplexityCallback(group_by="domain", sample_id="name", worst=6, decode=decode_bytes, interval=0.95)
    trainer = pl.Trainer(
        callbacks=[callback],
        logger=TensorBoardLogger(args.log_dir, name="", default_hp_metric=False),
        max_steps=args.steps,
        val_check_interval=max(1, args.steps // 6),
        log_every_n_steps=20,
        devices=1,
        enable_checkpointing=False,
    )
    train_loader = DataLoader(ShardStream(train_windows, corrupt_shard), BATCH_SIZE)
    trainer.fit(ByteTransformer(), train_loader, DataLoader(val_samples, BATCH_SIZE))

    print("\nValidation perplexity per byte (256 for a uniform distribution):")
    for key, value in sorted(trainer.callback_metrics.items()):
        if key.partition("/")[0] == "val_ppl":
            print(f"  {key:<16}{value:.3f}")
    print("\nTraining samples with the highest NLL relative to the preceding steps:")
    for sequence in callback.worst("train"):
        nll_summary = f"{sequence.nll:.2f} nats, baseline {sequence.baseline:.2f}"
        print(f"  {sequence.sample_id:<14} step {sequence.step}, {nll_summary}: {decode_bytes(sequence.target)!a:.40}")
    ((suspected_shard, _),) = Counter(
        sequence.sample_id.partition(":")[0] for sequence in callback.worst("train")
    ).most_common(1)
    print(f"Most of them come from shard {suspected_shard}. The corrupt shard is {corrupt_shard}.")

    tensorboard_command = [str(Path(sys.executable).with_name("tensorboard")), "--logdir", str(args.log_dir)]
    print(f"\nTo view the charts, run this command and open the links:\n  {shlex.join(tensorboard_command)}")
    print("  http://localhost:6006/#custom_scalars&_smoothingWeight=0\n  http://localhost:6006/#text")


if __name__ == "__main__":
    main()
