"""Corpora whose shape, not size, runs other tools out of memory. Give words to run only the cases that hold them."""

import csv
import json
import random
import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from harness import BERT, DATA, GPT2, Run, Verdicts, corpus, documents, fresh, measure, tokenize
from tokenizers import Tokenizer, models, trainers


def save(texts: Sequence[str], suffix: str) -> Path:
    path = DATA / f"hard.{suffix}"
    path.unlink(missing_ok=True)
    if suffix == "parquet":
        pq.write_table(pa.table({"text": texts}), path)
    elif suffix == "sqlite":
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("CREATE TABLE t (text)")
            db.executemany("INSERT INTO t VALUES (?)", ((text,) for text in texts))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            if suffix == "csv":
                csv.writer(file).writerows([["text"], *([text] for text in texts)])
            else:
                file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    return path


def run_on(path: Path, tokenizer: object, ceiling: float, *flags: object) -> Run:
    words = [path, "--tokenizer", tokenizer, "--output", fresh("out"), "--memory", int(ceiling), *flags]
    return measure(tokenize(*words), check=False, sample_seconds=0.02)


def report(verdict: Verdicts, case: str, run: Run, ceiling: float, code: int = 0) -> None:
    last_words = f"\n       {run.errors.splitlines()[-1]}" if run.code else ""
    verdict(f"{case}: {run} of {ceiling / 1e6:,.0f}{last_words}", run.code == code and run.peak_bytes <= ceiling)


def prose(size: int) -> str:
    text = "\n\n".join(documents(corpus("prose")))
    return (text * (size // len(text) + 1)).encode()[:size].decode(errors="ignore")


def short_then_long(verdict: Verdicts) -> None:
    text = prose(60_000_000)
    texts = [f"{n:9} " for n in range(200_000)] + [text[n * 50_000 :][:200_000] for n in range(1000)]
    for suffix in ("jsonl", "csv", "sqlite", "parquet"):
        report(verdict, f"200,000 of 10 B, then 1,000 of 200 KB, {suffix}", run_on(save(texts, suffix), GPT2, 1e9), 1e9)


def one_document(verdict: Verdicts) -> None:
    from transformers import AutoTokenizer

    text = prose(100_000_000)
    for name, suffixes in ((GPT2, ["csv", "sqlite", "parquet", "jsonl"]), (BERT, ["jsonl"])):
        for suffix in suffixes:
            run = run_on(save(["before", text, "after"], suffix), name, 1.5e9)
            report(verdict, f"one document of 100 MB, {suffix}, {name}", run, 1.5e9)
        if not run.code:
            ours = pq.read_table(DATA / "out")["input_ids"][1].values
            # The reference needs some 130 bytes for each byte of this.
            theirs = AutoTokenizer.from_pretrained(name).backend_tokenizer.encode_batch_fast([text])[0].ids
            verdict(f"its {len(ours):,} ids equal the reference's", ours.equals(pa.array(theirs, ours.type)))


def one_dense_document(verdict: Verdicts) -> None:
    run = run_on(save(["a,1." * 25_000_000], "jsonl"), GPT2, 1.5e9, "--append-eos", "--emit", "attention_mask")
    report(verdict, "one document of 100 MB with a token for each byte", run, 1.5e9)


def one_word(verdict: Verdicts) -> None:
    report(verdict, "50 MB of x is refused", run_on(save(["x" * 50_000_000], "jsonl"), GPT2, 1.5e9), 1.5e9, code=2)
    report(verdict, "4 MB of x", run_on(save(["x" * 4_000_000], "jsonl"), GPT2, 1e9), 1e9)


def no_pre_tokenizer(verdict: Verdicts) -> None:
    text, rng, tokenizer = prose(60_000_000), random.Random(0), Tokenizer(models.BPE())
    tokenizer.train_from_iterator(
        text[:500_000].splitlines(), trainers.BpeTrainer(vocab_size=2000, show_progress=False)
    )
    tokenizer.save(str(DATA / "bare.json"))
    texts, peaks = [text[at : at + 50_000] for at in rng.sample(range(59_000_000), 3000)], []
    for count in (300, 3000):
        run = run_on(save(texts[:count], "jsonl"), DATA / "bare.json", 1e9, "--workers", 1)
        report(verdict, f"{count:,} distinct documents of 50 KB, a BPE with no pre-tokenizer", run, 1e9)
        peaks.append(run.peak_bytes)
    verdict(f"ten times the documents take {peaks[1] / peaks[0]:.2f} times the memory", peaks[1] < 1.15 * peaks[0])


def padding(verdict: Verdicts) -> None:
    flags = ["--max-length", 4096, "--pad", "--emit", "labels"]
    report(
        verdict, "100,000 words, each padded to 4,096", run_on(save(["a"] * 100_000, "jsonl"), BERT, 1e9, *flags), 1e9
    )


def main() -> None:
    with Verdicts() as verdict:
        for case in (short_then_long, one_document, one_dense_document, one_word, no_pre_tokenizer, padding):
            if not sys.argv[1:] or any(word in case.__name__ for word in sys.argv[1:]):
                case(verdict)


if __name__ == "__main__":
    main()
