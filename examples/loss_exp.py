"""Compare `self.log("ppl", loss.exp())` at three batch sizes with the exact perplexity of the same model.

The text is 200 paragraphs of Python's manual. Requires `pip install transformers`.
"""

import argparse
from pydoc_data.topics import topics

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from ppl_metrics import PerplexityCallback


class NaivePerplexityModule(pl.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        loss = self.model(**batch).loss
        self.log("naive_ppl", loss.exp(), batch_size=len(batch["labels"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a Hugging Face Hub model ID or a local directory"
    )
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [paragraph for paragraph in "\n\n".join(topics.values()).split("\n\n") if len(paragraph) > 20]
    encoded = tokenizer(paragraphs[:200], truncation=True, max_length=64)["input_ids"]
    samples = [{"input_ids": ids, "labels": ids} for ids in encoded]

    module = NaivePerplexityModule(AutoModelForCausalLM.from_pretrained(args.model))
    for batch_size in (1, 4, 16):
        loader = DataLoader(samples, batch_size, collate_fn=DataCollatorForSeq2Seq(tokenizer))
        trainer = pl.Trainer(callbacks=[PerplexityCallback()], devices=1, logger=False, enable_progress_bar=False)
        (metrics,) = trainer.validate(module, loader, verbose=False)
        print(
            f"batch size {batch_size}: loss.exp() gives {metrics['naive_ppl']:.1f}, val_ppl is {metrics['val_ppl']:.1f}"
        )


if __name__ == "__main__":
    main()
