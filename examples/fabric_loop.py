"""`PerplexityMeter` in a Fabric loop, on any number of processes. Each token has two possible successors."""

import argparse

import torch
import torch.nn.functional as F
from lightning_fabric import Fabric  # or lightning.fabric
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ppl_metrics import PerplexityMeter

VOCAB_SIZE = 16


def compute_loss(model: nn.Module, ids: Tensor) -> Tensor:
    return F.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:])


def evaluate_model(model: nn.Module, loader: DataLoader) -> str:
    meter = PerplexityMeter()
    for batch_idx, ids in enumerate(loader):
        # `loader` and `batch_idx` let the meter drop the duplicate samples that a distributed sampler adds.
        with torch.no_grad(), meter.watch(ids, loader, batch_idx):
            compute_loss(model, ids)
    metrics = meter.compute()
    return f"perplexity {metrics['ppl']:.3f} on {metrics['tokens']:.0f} tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    fabric = Fabric(accelerator="cpu", devices=parser.parse_args().devices)
    fabric.launch()
    fabric.seed_everything(0)

    sequences = torch.randint(1, 3, (2101, 16)).cumsum(1) % VOCAB_SIZE
    train_loader, val_loader = fabric.setup_dataloaders(
        DataLoader(sequences[101:], 10), DataLoader(sequences[:101], 10)
    )
    model = nn.Embedding(VOCAB_SIZE, VOCAB_SIZE)
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), 0.2))

    fabric.print("before:", evaluate_model(model, val_loader))
    for ids in train_loader:
        optimizer.zero_grad()
        fabric.backward(compute_loss(model, ids))
        optimizer.step()
    fabric.print("after:", evaluate_model(model, val_loader))
    fabric.barrier()


if __name__ == "__main__":
    main()
