"""The usual script for tuning on a table: transformers, with each label written before its text.

    python tools/peer_training.py MODEL TABLE.csv TOKENS OUTPUT

It trains until it has scored so many tokens, in bfloat16 where the processor has it, and saves the model.
"""

import csv
import itertools
import sys

import torch
import transformers

BATCH = 32  # Rows. They are batched by length, so that little is padding.


def main(name: str, table: str, tokens: str, output: str) -> None:
    with open(table, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    texts = sorted((f"{row['code']}: {row['text']}{tokenizer.eos_token}" for row in rows), key=len)
    batches = [
        tokenizer(texts[start : start + BATCH], padding=True, return_tensors="pt")
        for start in range(0, len(texts), BATCH)
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
    scored = 0
    for index in itertools.cycle(torch.randperm(len(batches)).tolist()):
        batch = batches[index]
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scored += int(batch["attention_mask"].sum())
        if scored >= int(tokens):
            break
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
