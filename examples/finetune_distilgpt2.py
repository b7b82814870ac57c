"""Fine-tune distilgpt2 on Python's manual and source, and report the exact perplexity of each domain.

Requires `pip install ".[huggingface]"`. For two processes, start it with `torchrun --nproc-per-node=2`.
It takes about a minute on a CPU.
"""

import argparse
import inspect
import math
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, TrainingArguments

from ppl_metrics.huggingface import PerplexityTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a Hugging Face Hub model ID or a local directory"
    )
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    texts = {"manual": "\n\n".join(topics.values()), "code": inspect.getsource(argparse)}
    samples = []
    for source, text in texts.items():
        paragraphs = dict.fromkeys(paragraph for paragraph in text.split("\n\n") if len(paragraph) > 80)
        for paragraph in list(paragraphs)[:150]:
            ids = tokenizer(paragraph, truncation=True, max_length=48)["input_ids"]
            samples.append({"input_ids": ids, "labels": ids, "source": source})

    trainer = PerplexityTrainer(  # replaces transformers.Trainer
        AutoModelForCausalLM.from_pretrained(args.model),
        TrainingArguments("distilgpt2-run", max_steps=args.steps, per_device_train_batch_size=4, logging_steps=10),
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=[sample for index, sample in enumerate(samples) if index % 10],
        eval_dataset=samples[::10],
        perplexity={"group_by": "source"},
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()
    if trainer.is_world_process_zero():
        for key in ("eval_ppl", "eval_ppl/manual", "eval_ppl/code"):
            print(f"{key:<16} {before[key]:.2f} before, {after[key]:.2f} after")
        print(f"exp(eval_loss), which depends on the batch size: {math.exp(after['eval_loss']):.2f}")


if __name__ == "__main__":
    main()
