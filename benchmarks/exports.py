"""Read the exports back with the code of the tools that they are for.

    exports.py NANOGPT LLM_C MODDED_NANOGPT

The arguments are clones of those three. It needs gcc, and PyTorch and `ai2-olmo-core` beside tokenmill. The training
scripts run when they are imported, so only their functions for reading are taken from them.
"""

import ast
import os
import subprocess
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import DATA, GPT2, Verdicts, corpus, fresh
from tokenizer_files import tokenizer_file

import tokenmill

READ_WITH_C = """
#include "llmc/dataloader.h"
int main(int count, char **words) {
    DataLoader loader;
    dataloader_init(&loader, words[1], 4, 256, 0, 1, 0);
    for (size_t batch = 0; batch < (loader.num_tokens - 1) / 1024; batch++) {
        dataloader_next_batch(&loader);
        fwrite(loader.inputs, sizeof(int), 1024, stdout);
    }
}
"""


def load_function(script: Path, name: str, **names: Any) -> Any:
    [node] = (node for node in ast.parse(script.read_text()).body if getattr(node, "name", None) == name)
    namespace = {"np": np, "torch": torch, "os": os, "Path": Path, **names}
    exec(compile(ast.Module([node], []), script, "exec"), namespace)
    return namespace[name]


def export(data: tokenmill.Dataset, to: str, pattern: str) -> list[Path]:
    tokenmill.export(data, to=to, output=(folder := fresh(f"export-{to}")), quiet=True)
    return sorted(folder.glob(pattern))


def check_olmo(verdict: Verdicts, data: tokenmill.Dataset, vocab_size: int) -> None:
    from olmo_core.data import NumpyPaddedFSLDatasetConfig, TokenizerConfig
    from olmo_core.data.utils import iter_document_indices

    paths, rows = list(map(str, export(data, "olmo", "*.npy"))), data["input_ids"]
    tokenizer = TokenizerConfig(vocab_size, eos_token_id=rows[0][-1], pad_token_id=0)
    config = NumpyPaddedFSLDatasetConfig(
        paths=paths, tokenizer=tokenizer, sequence_length=64, work_dir=str(fresh("olmo"))
    )
    dtype, found = config.get_dtype(), []
    for path in paths:
        ids = np.memmap(path, dtype, "r")
        found += [ids[start:end].tolist() for start, end in iter_document_indices(path, use_array_if_local=False)]
    (dataset := config.build()).prepare()
    starts = [dataset[number]["input_ids"][: len(row)].tolist() for number, row in enumerate(rows)]
    verdict(
        f"OLMo-core finds the documents as {dtype.__name__}", found == rows and starts == [row[:64] for row in rows]
    )


def main(nanogpt: Path, llmc: Path, modded: Path) -> None:
    settings = {"append_eos": True, "limit": 600, "partition_size": "2MB", "quiet": True}
    small = tokenmill.tokenize(corpus("prose"), tokenizer=GPT2, output=fresh("export-small"), **settings)
    multilingual = {"tokenizer": tokenizer_file("multilingual BERT"), "eos_token": "[SEP]"}
    large = tokenmill.tokenize(corpus("prose"), output=fresh("export-large"), **multilingual, **settings)
    ids, large_ids = (list(chain.from_iterable(data["input_ids"])) for data in (small, large))
    with Verdicts() as verdict:
        [path] = export(small, "nanogpt", "*.bin")
        path.with_name("train.bin").symlink_to(path)
        cpu = {"device": "cpu", "device_type": "cpu", "batch_size": 1, "block_size": len(ids) - 1}
        inputs, targets = load_function(nanogpt / "train.py", "get_batch", data_dir=path.parent, **cpu)("train")
        verdict("nanoGPT's batch has the ids", (inputs[0].tolist(), targets[0].tolist()) == (ids[:-1], ids[1:]))

        [path] = export(small, "llmc", "*.bin")
        verdict(
            "llm.c's Python reads 16 bits",
            load_function(llmc / "train_gpt2.py", "_load_data_shard")(path).tolist() == ids,
        )
        (source := DATA / "read.c").write_text(READ_WITH_C)
        subprocess.run(["gcc", "-O2", "-w", "-I", llmc, source, "-o", DATA / "read", "-lm"], check=True)
        read = np.frombuffer(subprocess.check_output([DATA / "read", path]), np.int32).tolist()
        verdict("llm.c's C reads the batches", read == ids[: (len(ids) - 1) // 1024 * 1024])
        torch.empty, empty = (lambda *sizes, pin_memory, **more: empty(*sizes, **more)), torch.empty  # there is no GPU
        verdict(
            "modded-nanogpt reads them",
            load_function(modded / "train_gpt.py", "_load_data_shard")(path).tolist() == ids,
        )
        torch.empty = empty
        [path] = export(large, "llmc", "*.bin")
        read = load_function(llmc / "train_llama3.py", "_load_data_shard")(path).tolist()
        verdict("llm.c's Python reads 32 bits", read == large_ids)

        check_olmo(verdict, small, 50_257)
        check_olmo(verdict, large, 119_547)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
