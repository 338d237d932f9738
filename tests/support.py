"""Tokenizers, texts and shortcuts that tests share."""

import functools
import itertools
import json
import pydoc_data.topics
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tokenmill.tasks.common.memory import UNLIMITED
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.reader import RecordReader
from tokenmill.tasks.pipeline.source import open_source
from tokenmill.tasks.sources.overlap import OutputGuard

GPT2 = "openai-community/gpt2"
ROBERTA = "FacebookAI/roberta-base"
BERT = "google-bert/bert-base-multilingual-uncased"
CASED_BERT = "google-bert/bert-base-multilingual-cased"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
T5 = "google-t5/t5-small"
ALBERT = "albert/albert-base-v2"
XLMR = "FacebookAI/xlm-roberta-base"

OF_THE_RUN = ("run.json", "memory.json")
PAD, BOS, EOS, UNK = range(4)
WORDS = [f"w{number}" for number in range(100)]
PROSE = list(pydoc_data.topics.topics.values())

# What tokenizers disagree on: marks, scripts with no spaces, characters newer than some tables, odd whitespace.
FRAGMENTS = [
    *" " * 12,
    *"\n\n\t\r\x00\x0b\x0c\x1c\x85\xa0\xad\u180e\u200b\u200d\u2028\u3000\ufeff\ufffd\u2581",
    *"aAzZ019'\"`.,;!?-_/<>=#$%",
    *"éßİıΣςǅªº½²ﬁ™´¨＇，。、！中文日本語ｶﾞ가한😀🇩🇪ำൎ",
    *"\u0301\u0323\u0338\u0345\u07fd\u302e\U0001d165\U0001d16d\u1100\u1161\u11a8\u32ff\U0001fbf1\U000323b0\ua7ce",
    *"ſʰǈ٣ः्\u0600\u09c7\u09be\u0b47\u0b3e\u3099か\u314f\u1100\u0f71\u0f73\u0958©\u200c\U0001f3fb\u0344\u212b\ufdfa",
    *["'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'l", "\r\n", "  ", "\n\n\n", "##", "``", "''"],
    *["the", "hello", "World", "tokenization", "привет", "ΟΔΟΣ", "नमस्ते", "مرحبا", "12345", "x" * 60, "ab" * 70],
    *["<|endoftext|>", "<s>", "</s>", "<mask>", "[SEP]", "[UNK]", "[sep]", "<|im_start|>", "<extra_id_1>", "<s", "[SE"],
]


def tricky_texts(seed, count, longest=30, extra=()):
    rng = random.Random(seed)
    return ["".join(rng.choices([*FRAGMENTS, *extra], k=rng.randint(0, longest))) for _ in range(count)]


@functools.cache
def hub(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def slow(*values):
    """Parameters that only `make test-slow` runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def backend(name):
    """A copy of the reference, with no saved truncation or padding."""
    tokenizer = Tokenizer.from_str(hub(name).backend_tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def word_tokenizer(template=None):
    """One token a word: w0 is 4, w1 is 5, and so on."""
    specials = ["<pad>", "<s>", "</s>", "<unk>"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(specials + WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(specials)
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return tokenizer


def words(count):
    return " ".join(WORDS[:count])


def word_ids(start, end):
    return list(range(4 + start, 4 + end))


def id_lists(tokens):
    return [tokens.ids[start:end].tolist() for start, end in itertools.pairwise(tokens.offsets)]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_pretraining_sources(folder):
    """What examples/pretraining.yaml reads. Of each source, some is to be filtered and some is duplicated."""
    from crawls import GERMAN, article, write_crawl  # the tests under the newest Python have no warcio

    texts = sorted({text for text in PROSE if 3000 < len(text) < 9000})
    web, books, code = [article(seed, 20) for seed in range(8)], texts[8:11], texts[11:15]
    for name in ("crawl", "benchmarks", "books", "code"):
        (folder / name).mkdir()
    write_crawl(folder / "crawl/a.warc.gz", [*web, f"{web[0]} So it is.", "This page is short.", GERMAN, article(8)])
    write_jsonl(folder / "benchmarks/a.jsonl", [{"question": article(8)}])
    for number, text in enumerate([*books, f"Chapter 1\n{web[1]}"]):
        (folder / f"books/{number}.txt").write_text(text)
    files = [{"content": text, "license": "mit"} for text in [*code, code[0]]]
    write_jsonl(folder / "code/a.jsonl", [*files, {"content": web[0], "license": "other"}])


def read_rows(dataset):
    return [row for file in dataset.files for row in pq.read_table(file).to_pylist()]


def shard_bytes(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def files_under(folder):
    """All but the two that describe the last run."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name not in OF_THE_RUN)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def spilled_bytes(dask_worker):
    return sum(n for name, n in dask_worker.data.cumulative_metrics.items() if name == ("disk-write", "bytes"))


def command(*words):
    return [sys.executable, "-m", "tokenmill", *map(str, words)]


def cli(*words, **options):
    return subprocess.run(command(*words), capture_output=True, text=True, **options)


def read(source, spool=None, memory=UNLIMITED, **options):
    """Plan and read a source as a run does, in this process."""
    settings, folder = Settings.parse(options), Folder(str(spool or "/nowhere"))
    opened = open_source(source, settings, OutputGuard({"--output": folder.url}))
    result = SimpleNamespace(rows=[], records=0, skipped={}, bad=[], partitions=[], notes=opened.notes, batch_bytes=0)
    result.added = 0
    for partition in opened.partitions(settings.run.partition_size, folder):
        reader = RecordReader(partition, opened.spec, memory)
        for batch in reader.batches():
            result.rows += batch.to_pylist()
            result.batch_bytes = max(result.batch_bytes, batch.nbytes)
        result.partitions.append(partition)
        result.records += reader.records
        result.added += reader.added
        result.bad += reader.bad_records
        result.skipped = dict(reader.skipped + type(reader.skipped)(result.skipped))
    assert result.records + result.added == len(result.rows) + sum(result.skipped.values())
    result.texts = [row["rendered:0"] for row in result.rows]
    result.kept = lambda name: [row[f"kept:{name}"] for row in result.rows]
    return result


def numbered_text(number):
    return " ".join([WORDS[number % 100]] * (number % 7 + 1))


def ids_in(batches):
    """The kept `id` of each row, by batch."""
    return [batch["id"].tolist() for batch in batches]


def flat(lists):
    return list(itertools.chain.from_iterable(lists))
