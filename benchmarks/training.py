"""Measure the overhead of tracing within one run, by tracing every other step."""

import contextlib
import itertools
import os
import statistics
import sys
import time
import warnings

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from timing import disable_malloc_trimming, run_in_subprocess
from torch import nn
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from ppl_metrics import PerplexityCallback, PerplexityMeter
from ppl_metrics.meter import ANALYSIS_INTERVAL

WARMUP_STEPS = 20
TINY_LLAMA_CONFIG = {
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 10,
    "num_attention_heads": 2,
}
MODELS = {  # name -> (model factory, batch shape, step count)
    "GPT-2": (lambda: GPT2LMHeadModel(GPT2Config()), (1, 128), 100),
    "small GPT-2": (lambda: GPT2LMHeadModel(GPT2Config(n_embd=256, n_layer=4, n_head=4)), (2, 64), 160),
    "tiny, deep Llama": (lambda: LlamaForCausalLM(LlamaConfig(**TINY_LLAMA_CONFIG)), (2, 16), 500),
}
LLAMA_CONFIG = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
CUDA_MODELS = {
    "GPT-2, 8 x 1,024": (lambda: GPT2LMHeadModel(GPT2Config()), (8, 1024), 160),
    "Llama of 1.1B, 4 x 2,048": (lambda: LlamaForCausalLM(LlamaConfig(**LLAMA_CONFIG)), (4, 2048), 100),
}
ALL_OPTIONS = {
    "group_by": "domain",
    "interval": 0.95,
    "by_position": True,
    "accuracy": True,
    "entropy": True,
    "worst": 10,
}
QUIET_OPTIONS = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
QUIET_OPTIONS["log_every_n_steps"] = 0  # a median would hide logging steps, so they are a case of their own


class Module(pl.LightningModule):
    def __init__(self, model, step):
        super().__init__()
        self.model, self.step = model, step

    def training_step(self, batch, batch_idx):
        return self.step(self.model, batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-5)


def run_forward(model, batch):
    return model(
        batch["input_ids"], attention_mask=batch.get("attention_mask"), labels=batch["labels"], use_cache=False
    )


def return_loss(model, batch):
    return run_forward(model, batch).loss


def return_logits(model, batch):
    outputs = run_forward(model, batch)
    return {"loss": outputs.loss, "logits": outputs.logits, "labels": batch["labels"]}


def return_mean_nll(model, batch):
    return {"loss": (loss := return_loss(model, batch)), "mean_nll": loss, "tokens": batch["labels"][:, 1:].numel()}


class AlternatingTimer(pl.Callback):
    """Time each step, and remove `callback` from the Trainer for every other step."""

    def __init__(self, callback=None):
        self.callback, self.timestamps, self.peak_bytes = callback, [], []

    def record_timestamp(self, device):
        if device.type == "cuda":
            torch.cuda.synchronize()
            self.peak_bytes.append(torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()
        self.timestamps.append(time.perf_counter())

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.record_timestamp(module.device)
        trainer.callbacks = [self] if batch_idx % 2 else [self.callback, self]

    on_validation_batch_end = on_train_batch_end

    def compute_time_ratio(self):
        """Return the typical ratio of a traced step's time to the mean of its neighbors, and its 95% margin of error.

        One traced step in `ANALYSIS_INTERVAL` may analyze the others, so those steps have a median of their own.
        """
        durations = [None, *(after - before for before, after in itertools.pairwise(self.timestamps))]
        ratios, analysis_ratios = [], []
        for index in range(WARMUP_STEPS + 1, len(durations) - 1, 2):
            traced_count = (index + 1) // 2
            is_analysis_step = traced_count % ANALYSIS_INTERVAL == 0 and traced_count > ANALYSIS_INTERVAL
            ratio = 2 * durations[index] / (durations[index - 1] + durations[index + 1])
            (analysis_ratios if is_analysis_step else ratios).append(ratio)
        lower_quartile, median, upper_quartile = statistics.quantiles(ratios)
        analysis_share = (statistics.median(analysis_ratios or [median]) - median) / ANALYSIS_INTERVAL
        # The large-sample margin of error of a median, estimated from the interquartile range.
        return median + analysis_share, 1.57 * (upper_quartile - lower_quartile) / len(ratios) ** 0.5


def format_overhead(ratio, margin):
    return f"{ratio - 1:+.1%} ± {margin:.1%}"


def make_loader(name, vocab_size, padded=False, group_count=3, world_size=1):
    _, (batch_size, length), step_count = (MODELS | CUDA_MODELS)[name]
    samples = []
    for index in range(world_size * batch_size * step_count):
        ids = torch.randint(vocab_size, (length,))
        is_token = torch.arange(length) < length - 1 - index % 3
        mask = (
            {"attention_mask": is_token.long(), "labels": ids.masked_fill(~is_token, -100)}
            if padded
            else {"labels": ids}
        )
        samples.append({"input_ids": ids, "domain": index % group_count, **mask})
    return DataLoader(samples, batch_size)


def measure_trainer_overhead(name, device, step=return_loss, options=None, data=None, **trainer_options):
    model = MODELS[name][0]()
    vocab_size = model.config.vocab_size
    options = options | {"token_bytes": [3] * vocab_size} if options == ALL_OPTIONS else options or {}
    timer = AlternatingTimer(PerplexityCallback(**options))
    settings = {"devices": 1, "max_epochs": 1, "limit_val_batches": 0, **QUIET_OPTIONS, **trainer_options}
    trainer = pl.Trainer(callbacks=[timer.callback, timer], accelerator=device, **settings)
    trainer.fit(Module(model, step), make_loader(name, vocab_size, **data or {}))
    return timer.compute_time_ratio()


def measure_meter_overhead(name, device):
    model, meter, timer = MODELS[name][0]().to(device), PerplexityMeter(), AlternatingTimer()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    for index, batch in enumerate(make_loader(name, model.config.vocab_size)):
        batch = {key: value.to(device) for key, value in batch.items()}
        with meter.watch(batch) if index % 2 else contextlib.nullcontext():
            loss = return_loss(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        timer.record_timestamp(loss.device)
    return timer.compute_time_ratio()


CASES = {
    "traced loss": {},
    "traced loss, with an `attention_mask`": {"data": {"padded": True}},
    "returned `mean_nll`": {"step": return_mean_nll},
    "returned logits": {"step": return_logits, "options": {"shift": True}},
    "`extract`": {"step": return_logits, "options": {"shift": True, "extract": lambda outputs, batch: outputs}},
    "`watch=False`, returned `mean_nll`": {"step": return_mean_nll, "options": {"watch": False}},
    "`watch=False`, returned logits": {"step": return_logits, "options": {"watch": False, "shift": True}},
    "every option": {"options": ALL_OPTIONS},
    "1,000 groups": {"options": {"group_by": "domain"}, "data": {"group_count": 1000}},
    "a logging step": {"log_every_n_steps": 1},
}


def benchmark_callback(device):
    disable_malloc_trimming()
    for case, settings in CASES.items():
        names = [name for name in MODELS if name != "GPT-2" or not settings]
        yield {
            "source": case,
            "GPT-2": "",
            **{name: format_overhead(*measure_trainer_overhead(name, device, **settings)) for name in names},
        }
    yield {
        "source": "`PerplexityMeter.watch`",
        "GPT-2": "",
        **{name: format_overhead(*measure_meter_overhead(name, device)) for name in names},
    }


def benchmark_cuda_training(device):
    for name, (make_model, _, _) in CUDA_MODELS.items():
        for is_compiled in (False, True):
            torch.compiler.reset()
            with torch.device(device):
                model = make_model()
            timer = AlternatingTimer(PerplexityCallback())
            settings = {"devices": 1, "max_epochs": 1, "limit_val_batches": 0, "precision": "bf16-mixed"}
            trainer = pl.Trainer(callbacks=[timer.callback, timer], accelerator=device, **settings, **QUIET_OPTIONS)
            module = Module(torch.compile(model) if is_compiled else model, return_loss)
            trainer.fit(module, make_loader(name, model.config.vocab_size, padded=True))
            yield {
                "model": name,
                "compiled": str(is_compiled),
                "untraced step": f"{1e3 * (timer.timestamps[-2] - timer.timestamps[-3]):.1f} ms",
                "time": format_overhead(*timer.compute_time_ratio()),
                "peak memory": f"{timer.peak_bytes[-1] / timer.peak_bytes[-2] - 1:+.2%}",
            }


def benchmark_ddp(device):
    """Run this file as a script, which Lightning executes again for the second rank."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    for case in ("traced loss", "1,000 groups"):
        names = [name for name in MODELS if name != "GPT-2"]
        yield {
            "source": case,
            **{name: format_overhead(*run_in_subprocess(__file__, name, case, env=environment)) for name in names},
        }


def make_decoder():
    return nn.ModuleDict({"table": nn.Embedding(256, 32), "head": nn.Linear(32, 256)})


def compute_loss_per_time_step(model, ids):
    logits = model["head"](model["table"](ids[:, :-1]))
    return sum(F.cross_entropy(logits[:, t], ids[:, t + 1]) for t in range(logits.shape[1]))


def compute_masked_loss_per_time_step(model, ids):
    logits, loss = model["head"](model["table"](ids[:, :-1])), 0
    for t in range(logits.shape[1]):
        target = ids[:, t + 1]
        loss = loss + (F.cross_entropy(logits[:, t], target, reduction="none") * (target != 0)).sum()
    return loss


def compute_recurrent_loss(model, ids):
    hidden, loss = None, 0
    for t in range(ids.shape[1] - 1):
        hidden = model["cell"](model["table"](ids[:, t]), hidden)
        loss = loss + F.cross_entropy(model["head"](hidden), ids[:, t + 1])
    return loss


def compute_single_loss(model, ids):
    return F.cross_entropy(model["head"](model["table"](ids[:, :-1])).flatten(0, 1), ids[:, 1:].flatten())


def benchmark_loops(device):
    disable_malloc_trimming()
    for case, step, (batch_size, length), step_count, options in (
        ("validation: a call at each of 400 time steps", compute_loss_per_time_step, (16, 400), 50, {}),
        ("validation: the same, with a GRU cell at each", compute_recurrent_loss, (16, 400), 50, {}),
        ("validation: unreduced and masked, at each of 1,000", compute_masked_loss_per_time_step, (16, 1000), 40, {}),
        ("validation: the same at each of 4,000", compute_masked_loss_per_time_step, (16, 4000), 32, {}),
        ("training: a byte model", compute_single_loss, (32, 256), 400, {}),
        (
            "training: the same with `interval` and `by_position`",
            compute_single_loss,
            (32, 256),
            400,
            {"interval": 0.95, "by_position": True},
        ),
    ):
        model, timer = make_decoder(), AlternatingTimer(PerplexityCallback(**options))
        model["cell"] = nn.GRUCell(32, 32)
        data = DataLoader(torch.randint(256, (step_count * batch_size, length + 1)), batch_size)
        trainer = pl.Trainer(
            callbacks=[timer.callback, timer], accelerator=device, devices=1, max_epochs=1, **QUIET_OPTIONS
        )
        if step is compute_single_loss:
            trainer.fit(Module(model, step), data)
        else:
            trainer.validate(Module(model, step), data, verbose=False)
        baseline_time = statistics.median(
            end - start for start, end in zip(timer.timestamps[1::2], timer.timestamps[2::2], strict=False)
        )
        yield {
            "step": case,
            "untraced": f"{1e3 * baseline_time:.1f} ms",
            "traced": f"{timer.compute_time_ratio()[0]:.2f}x",
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    disable_malloc_trimming()
    settings = CASES[sys.argv[2]]
    result = measure_trainer_overhead(
        sys.argv[1],
        "cpu",
        **settings | {"data": settings.get("data", {}) | {"world_size": 2}},
        devices=2,
        strategy="ddp",
    )
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(*result)
    torch.distributed.barrier()
