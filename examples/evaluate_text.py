"""Test-set perplexity of a Hugging Face causal language model on a text file. Requires `pip install transformers`."""

import argparse
import sys
from pathlib import Path

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from ppl_metrics import PerplexityCallback, SlidingWindows, token_byte_lengths


class EvaluationModule(pl.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def test_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Tensor]:
        inputs, targets = batch  # The targets are already shifted, so `labels` is not passed to the model.
        return {"logits": self.model(inputs, use_cache=False).logits, "target": targets}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument(
        "--model", default="openai-community/gpt2", help="a Hugging Face Hub model ID or a local directory"
    )
    parser.add_argument("--size", type=int, default=1024, help="window size in tokens")
    parser.add_argument("--stride", type=int, help="offset between windows in tokens (default: --size)")
    parser.add_argument("--batch-size", type=int, default=1)
    args = parser.parse_args()
    sys.stdout.reconfigure(errors="replace")  # Lightning's progress bar prints non-ASCII characters.

    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {args.text} as UTF-8 text: {error}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    try:
        windows = SlidingWindows(tokens, args.size, args.stride)
    except ValueError as error:
        sys.exit(str(error))
    model = AutoModelForCausalLM.from_pretrained(args.model).float()
    if args.size > (max_length := getattr(model.config, "max_position_embeddings", args.size)):
        sys.exit(
            f"{args.model} accepts at most {max_length} tokens, but --size is {args.size}. Pass --size {max_length}."
        )

    callback = PerplexityCallback(token_bytes=token_byte_lengths(tokenizer))
    trainer = pl.Trainer(callbacks=[callback], logger=False)
    (metrics,) = trainer.test(EvaluationModule(model), DataLoader(windows, args.batch_size), verbose=False)
    trainer.print(
        f"perplexity {metrics['test_ppl']:.4f}, {metrics['test_bpb']:.4f} bits per byte, "
        f"{metrics['test_tokens']:,.0f} targets"
    )


if __name__ == "__main__":
    main()
