"""Lightning modules, step functions, datasets and Trainer factories shared by the tests."""

import math

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ppl_metrics import PerplexityCallback
from tests.support.helpers import approx, compute_reference_nll

VOCAB_SIZE = 11


def compute_mean_loss(module, x, y):
    return F.cross_entropy(module(x).flatten(0, 1), y.flatten())


def return_logits(module, x, y):
    logits = module(x)
    return {"loss": F.cross_entropy(logits.flatten(0, 1), y.flatten()), "logits": logits, "target": y}


def return_mean_nll(module, x, y):
    return {"loss": (loss := compute_mean_loss(module, x, y)), "mean_nll": loss, "tokens": (y != -100).sum()}


def compute_non_token_loss(module, x, y):
    return module(x).square().mean()


def return_flat_time_major(module, x, y):
    logits, target = module(x).transpose(0, 1).flatten(0, 1), y.T.flatten()
    return {"loss": F.cross_entropy(logits, target), "logits": logits, "target": target}


class Bigram(pl.LightningModule):
    """A lookup table of logits, so expected values need no forward pass. With `lr=0.0`, the table is constant."""

    def __init__(self, step=compute_mean_loss, lr=0.0):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(make_logit_table(), freeze=False)
        self.step, self.lr = step, lr

    def forward(self, x):
        return self.table(x)

    def training_step(self, batch, batch_idx):
        return self.step(self, *batch[:2])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(self, *batch[:2])

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def make_logit_table():
    # Multiples of 1/8 are exact in 16-bit floats, so every precision has the same logits.
    return torch.randint(-24, 24, (VOCAB_SIZE, VOCAB_SIZE), generator=torch.Generator().manual_seed(7)) / 8


def make_tokens(sample_count, length=6, seed=0):
    """Return inputs and targets of shape (sample_count, length). Targets are right-padded with -100."""
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randint(VOCAB_SIZE, (2, sample_count, length), generator=generator)
    y[torch.arange(length) >= torch.randint(1, length + 1, (sample_count, 1), generator=generator)] = -100
    return x, y


def make_loader(*tensors, batch_size=4, loader_class=DataLoader, **options):
    return loader_class(TensorDataset(*tensors), batch_size=batch_size, **options)


def compute_expected_nll(x, y):
    return compute_reference_nll(make_logit_table()[x], y)


def compute_expected_metrics(stage, x, y, suffix=""):
    token_count = (y != -100).sum().item()
    ce = compute_expected_nll(x, y).sum() / token_count
    return {f"{stage}_ppl{suffix}": math.exp(ce), f"{stage}_ce{suffix}": ce, f"{stage}_tokens{suffix}": token_count}


def assert_logged(logged, *expectations):
    logged = getattr(logged, "callback_metrics", logged)
    for expected in expectations:
        assert {key: float(logged[key]) for key in expected} == approx(expected)


def make_trainer(*callbacks, package=pl, **options):
    defaults = {"max_epochs": 1, "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults |= {"accelerator": "cpu", "enable_checkpointing": any("Checkpoint" in type(c).__name__ for c in callbacks)}
    return package.Trainer(callbacks=list(callbacks) or [PerplexityCallback()], **defaults | options)


def run_fit(module, data, *callbacks, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(module, make_loader(*data), make_loader(*data, batch_size=3))
    return trainer


def read_scalars(log_dir):
    """Read the TensorBoard event files in `log_dir` as {tag: [(step, value), ...]}."""
    events = EventAccumulator(str(log_dir), purge_orphaned_data=False).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def compute_untraced_loss(logits, target):
    with torch._C.DisableTorchFunction():
        return F.cross_entropy(logits, target)


def make_shifted_step(return_shifted, fused):
    def step(module, x, y):
        logits = module(x)
        loss = (compute_untraced_loss if fused else F.cross_entropy)(logits[:, :-1].transpose(1, 2), x[:, 1:])
        return {
            "loss": loss,
            **({"logits": logits[:, :-1], "labels": x[:, 1:]} if return_shifted else {"logits": logits, "labels": x}),
        }

    return step


def compute_loss_from_probabilities(module, probabilities, y):
    return F.cross_entropy(torch.stack([probabilities, 1 - probabilities], 1).log() + 0 * module.table.weight.sum(), y)


def make_single_token_loader(*probabilities):
    return make_loader(torch.tensor(probabilities), torch.zeros(len(probabilities)).long(), batch_size=1)


class CombinedBatchBigram(Bigram):
    def training_step(self, batch, batch_idx):
        return self.step(self, [sub_batch for sub_batch in batch.values() if sub_batch is not None])

    validation_step = training_step


def sum_sub_batch_losses(module, sub_batches):
    return sum(compute_mean_loss(module, *sub_batch) for sub_batch in sub_batches)


def run_validation(module, loaders, **options):
    return make_trainer(PerplexityCallback(**options)).validate(module, loaders, verbose=False)[0]


def make_data_with_corrupt_sample(sample_count, corrupt_index):
    """Return top-3 targets for every sample except `corrupt_index`, which gets the least likely targets."""
    x = torch.randint(VOCAB_SIZE, (sample_count, 6))
    y = make_logit_table()[x].topk(3).indices.gather(-1, torch.randint(3, (sample_count, 6, 1)))[..., 0]
    y[corrupt_index] = make_logit_table()[x[corrupt_index]].argmin(-1)
    return x, y
