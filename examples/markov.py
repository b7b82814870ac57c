"""Compare the metrics with theory, on a Markov chain whose entropy rate is known. Requires matplotlib.

The next of four symbols is the current one plus a jump of 1, 2, 3 or 4, modulo 4, with fixed probabilities. The
stationary distribution is uniform, so the entropy rate H is the entropy of the jump probabilities.
"""

import argparse
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ppl_metrics import PerplexityCallback, functional

JUMP_PROBS = torch.tensor([1 / 2, 1 / 4, 1 / 8, 1 / 8])  # H = 1.75 bits
REVERSED_JUMP_PROBS = JUMP_PROBS.flip(0)


def make_transition_matrix(jump_probs: Tensor) -> Tensor:
    return torch.stack([jump_probs.roll(symbol + 1) for symbol in range(4)])


def sample_texts(jump_probs: Tensor, text_count: int, length: int) -> tuple[Tensor, Tensor]:
    """Return input symbols and next-symbol targets, both of shape [text_count, length]."""
    jumps = 1 + torch.multinomial(jump_probs, text_count * length, replacement=True).view(text_count, length)
    symbols = torch.cat([torch.randint(4, (text_count, 1)), jumps], 1).cumsum(1) % 4
    return symbols[:, :-1], symbols[:, 1:]


class Bigram(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Embedding(4, 4)
        self.history: list[float] = []

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.logits(batch[0]).transpose(1, 2), batch[1])

    validation_step = training_step

    def on_train_epoch_end(self) -> None:
        self.history.append(self.trainer.callback_metrics["val_ppl"].item())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.5)


def compute_running_estimates(logits: Tensor, jump_probs: Tensor, text_count: int, length: int) -> Tensor:
    """Return -(1/N) log P_M of the first N symbols of each text, in bits, with shape [text_count, length]."""
    symbols, next_symbols = sample_texts(jump_probs, text_count, length)
    nll = functional.token_nll(logits[symbols], next_symbols, unit="bits")
    return nll.double().cumsum(1) / torch.arange(1, length + 1)


def plot_results(
    path: Path, history: list[float], min_perplexity: float, panels: dict[str, tuple[Tensor, float]]
) -> None:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    training_axes, *estimate_axes = figure.subplots(1, 3)
    training_axes.plot(range(1, len(history) + 1), history, marker=".", label="val_ppl")
    training_axes.axhline(min_perplexity, color="black", linestyle="--", label="$2^H$")
    training_axes.set(title="Training reaches the lower bound", xlabel="epoch", ylabel="perplexity")
    for axes, (title, (estimates, exact_ce)) in zip(estimate_axes, panels.items(), strict=True):
        lengths = torch.logspace(1, torch.tensor(estimates.shape[1]).log10(), 300).long().clamp(max=estimates.shape[1])
        lines = axes.semilogx(lengths, estimates[:, lengths - 1].T, color="C0", alpha=0.6, linewidth=1)
        lines[0].set_label(r"$-\frac{1}{N}\log_2 P_M$ of one text")
        axes.axhline(exact_ce, color="black", linestyle="--", label="exact cross-entropy")
        axes.set(title=title, xlabel="N, symbols read", ylabel="bits per symbol", ylim=(1.2, 3.4))
    for axes in figure.axes:
        axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=100_000, help="symbols in each long text")
    parser.add_argument("--figure", type=Path, default=Path("markov.png"))
    args = parser.parse_args()

    pl.seed_everything(0)
    model = Bigram()
    loaders = [DataLoader(TensorDataset(*sample_texts(JUMP_PROBS, text_count, 256)), 64) for text_count in (512, 2048)]
    quiet_options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    pl.Trainer(callbacks=[PerplexityCallback()], max_epochs=20, accelerator="cpu", **quiet_options).fit(model, *loaders)

    logits = model.logits.weight.detach()
    min_perplexity = 2 ** functional.entropy(make_transition_matrix(JUMP_PROBS).log(), unit="bits").item()
    exact_ce, reversed_ce = (
        functional.cross_entropy(logits, make_transition_matrix(probs), unit="bits").item()
        for probs in (JUMP_PROBS, REVERSED_JUMP_PROBS)
    )
    ergodic = compute_running_estimates(logits, JUMP_PROBS, 6, args.length)
    # Each text comes entirely from one of two chains, so no single text is representative of the mixture.
    mixed = torch.cat(
        [compute_running_estimates(logits, probs, 3, args.length) for probs in (JUMP_PROBS, REVERSED_JUMP_PROBS)]
    )
    panels = {
        "Ergodic: one long text is enough": (ergodic, exact_ce),
        "A mixture: one long text misleads": (mixed, (exact_ce + reversed_ce) / 2),
    }
    plot_results(args.figure, model.history, min_perplexity, panels)

    print(f"validation perplexity {model.history[-1]:.4f}, lower bound {min_perplexity:.4f}")
    for title, (estimates, exact_ce) in panels.items():
        print(f"{title}: exact {exact_ce:.4f} bits, estimates", *(f"{value:.4f}" for value in estimates[:, -1]))


if __name__ == "__main__":
    main()
