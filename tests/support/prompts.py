"""Prompts with one-token answers, and collation in the common batch layouts."""

import torch
import torch.nn.functional as F


def make_questions(count=200, seed=0):
    """Return `count` sequences, each a random prompt followed by answer token 1 or 2."""
    generator = torch.Generator().manual_seed(seed)
    prompts = [torch.randint(3, 11, (6 + index % 5,), generator=generator) for index in range(count)]
    return [torch.cat([prompt, torch.randint(1, 3, (1,), generator=generator)]) for prompt in prompts]


def collate_answers(samples, style):
    """Return the batch, and a function that maps (batch, logit_table) to (logits, targets)."""
    padding_side, pad_id = {"left": ("left", 10), "no mask": ("left", 0)}.get(style, ("right", 10))

    def pad_rows(rows, value):
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, padding_side)

    labels = [F.pad(sample[-1:], (len(sample) - 1, 0), value=-100) for sample in samples]
    attention_mask = pad_rows([torch.ones_like(sample) for sample in samples], 0)
    if style == "shifted":
        return (pad_rows(samples, pad_id)[:, :-1], pad_rows(labels, -100)[:, 1:]), lambda batch, logit_table: (
            logit_table[batch[0]],
            batch[1],
        )
    if style == "packed":
        batch = {"input_ids": torch.cat(samples)[None], "labels": torch.cat(labels)[None]}
        batch["position_ids"] = torch.cat([torch.arange(len(sample)) for sample in samples])[None]
    elif style == "encoder":
        batch = {
            "labels": torch.stack([sample[-1:] for sample in samples]),
            "input_ids": pad_rows([sample[:-1] for sample in samples], pad_id),
        }
        batch["attention_mask"] = attention_mask[:, 1:]
        last_prompt_ids = torch.stack([sample[-2:-1] for sample in samples])
        return batch, lambda batch, logit_table: (logit_table[last_prompt_ids], batch["labels"])
    else:
        batch = {"labels": pad_rows(labels, -100), "input_ids": pad_rows(samples, pad_id)}
        batch |= {} if style == "no mask" else {"attention_mask": attention_mask}
    return batch, lambda batch, logit_table: (logit_table[batch["input_ids"][:, :-1]], batch["labels"][:, 1:])
