"""What the training benchmarks share: the corpus by line, and the two recipes.

training.py tokenmill|stock RECIPE INPUT OUTPUT [MEMORY [SPILL_DIR [MERGE_TABLE]]]

trains one, as a user's script would.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

JOB_2, BYTE_LEVEL = "job-2", "byte-level"
VOCAB_SIZE = 200_261


def recipe(name: str, vocab_size: int = VOCAB_SIZE) -> tuple[Any, Any]:
    if name == BYTE_LEVEL:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        return tokenizer, trainers.BpeTrainer(
            vocab_size=vocab_size, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
        )
    tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Lowercase(), normalizers.NFKC(), normalizers.StripAccents()]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.ByteLevel()])
    return tokenizer, trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"]
    )


def lines_of(document: str) -> Iterator[str]:
    """Those that tokenmill reads from a text file: none is blank, and none has its line end."""
    return (line.rstrip("\r") for line in document.split("\n") if line.strip(" \t\r"))


def lines_file() -> Path:
    from harness import DATA, both_corpora, documents

    if not (path := DATA / "train-lines.txt").exists():
        with path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(f"{line}\n" for document in documents(*both_corpora()) for line in lines_of(document))
    return path


def main(
    who: str, name: str, source: str, output: str, memory: str | None = None, spill_dir: str = "", table: str = ""
) -> None:
    tokenizer, trainer = recipe(name)
    if who == "tokenmill":
        import tokenmill

        settings = {"memory": memory, "spill_dir": spill_dir or None, "merge_table": table or None, "json": True}
        tokenmill.train(source, tokenizer=tokenizer, trainer=trainer, output=output, **settings)
        return
    with open(source, encoding="utf-8", newline="\n") as file:
        tokenizer.train_from_iterator((line[:-1] for line in file), trainer)
    Path(output).mkdir()
    tokenizer.save(f"{output}/tokenizer.json")


if __name__ == "__main__":
    main(*sys.argv[1:])
