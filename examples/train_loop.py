"""Train a small GPT-2 on a SQLite table as it lies, or on the dataset that sqlite_windows.yaml makes of it.

python examples/train_loop.py docs.sqlite [STEPS]
python examples/train_loop.py out/windows [STEPS]
"""

import sys
from itertools import islice

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import tokenmill


def main(source: str, steps: str = "100") -> None:
    if source.endswith(".sqlite"):
        read = {"table": "documents", "text": "{title} {text}", "tokenizer": "openai-community/gpt2"}
        loader = tokenmill.stream(
            source, **read, max_length=1024, overflow="window", emit="labels", batch_size=2, shuffle=True
        )
    else:
        loader = tokenmill.load(source, batch_size=2, shuffle=True)
    model = GPT2LMHeadModel(GPT2Config(n_embd=64, n_layer=2, n_head=2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step, batch in enumerate(islice(loader.torch(), int(steps)), 1):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
