"""Exact BPE and WordPiece in rounds, with the stock trainer as the oracle."""

import json
import os
import random
from collections import Counter
from types import SimpleNamespace

import pyarrow as pa
import pytest
from support import PROSE
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import tokenmill
from tokenmill import InputError
from tokenmill.display import describe_status
from tokenmill.flows.incremental import CompletedPass
from tokenmill.flows.monitor.progress import MemoryMeter, Progress
from tokenmill.flows.training import rounds
from tokenmill.tasks.common.memory import UNLIMITED
from tokenmill.tasks.dataset.check import read_status
from tokenmill.tasks.dataset.parts import write_part
from tokenmill.tasks.io.disk_index import DiskIndex
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.vocab.bpe import deduplicate_merges, merged_id_pairs, vocab_after_merges
from tokenmill.tasks.vocab.rounds import RoundSpec, load_initial_vocab
from tokenmill.tasks.vocab.select import count_histogram
from tokenmill.tasks.vocab.trainer_config import BpeRules
from tokenmill.tasks.vocab.word_files import SCHEMA, write_words

SEEDS = int(os.environ.get("TOKENMILL_ROUND_SEEDS", "8"))
LINES = [line for text in PROSE[:20] for line in text.splitlines() if line.strip()]


@pytest.fixture
def merging_here(monkeypatch):
    """Each round's merging runs in the tests' process, which saves over a second a round."""
    monkeypatch.setattr(rounds, "run_in_merging_process", lambda context, function, *sizes: function())
    monkeypatch.setattr(rounds, "send_to_parent", lambda _: None)


def in_rounds(counts, rules, table_bytes, path, monkeypatch):
    """The rounds with no cluster. Returns the first tokens, all tokens, the merges and the number of rounds."""
    monkeypatch.setattr(
        rounds, "run_stage", lambda _, stage, name, task, parts: [task(p, UNLIMITED, lambda *_: None) for p in parts]
    )
    folder = Folder(str(path))
    words = pa.table([[word.encode() for word in counts], list(counts.values())], schema=SCHEMA)
    histogram = count_histogram(False, words)
    chars = json.dumps({"chars": histogram.chars.tolist(), "counts": histogram.char_counts.tolist()})
    spec = RoundSpec(folder, rules, 1, False, 1000, write_part(folder, chars.encode(), ".json"))
    ledger = SimpleNamespace(folder=folder, reusable=lambda key: None)
    plan = SimpleNamespace(
        ledger=ledger, table_bytes=table_bytes, trainer_config=SimpleNamespace(base_size=0, unigram=None)
    )
    with DiskIndex(path) as disk_index:
        context = SimpleNamespace(disk_index=disk_index, progress=Progress(MemoryMeter(count_caller=True), print))
        spec = rounds.merge_in_rounds(
            context, plan, spec, "0" * 32, lambda: [write_words(folder, 0, words.to_batches())]
        )
    first = load_initial_vocab(spec).tokens
    tokens = vocab_after_merges(first, spec.read_merges(), rules.continuing_subword_prefix)
    return (
        first,
        tokens,
        [[tokens[a], tokens[b]] for a, b in merged_id_pairs(deduplicate_merges(spec.read_merges()))],
        len(spec.done_rounds),
    )


def stock(texts, pre_tokenizer=None, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(show_progress=False, **options))
    return json.loads(tokenizer.to_str())["model"]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_options_and_a_tiny_table_give_the_stock_result(merging_here, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(rounds, "FIRST_PAIRS", rng.choice([1, 3, 300]))
    letters = rng.choice(["ab", "abc", "aaab", "abcdé中😀", "ab#"])
    lengths = [rng.randint(1, rng.choice([12] * 9 + [150])) for _ in range(rng.randint(1, 40))]
    counts = {"".join(rng.choices(letters, k=length)): rng.randint(1, 6) for length in lengths}
    choices = {
        "min_frequency": rng.randint(0, 8),
        "max_token_length": rng.randint(0, 7),
        "continuing_subword_prefix": "@",
        "end_of_word_suffix": "</w>",
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.3} | {
        "vocab_size": rng.randint(1, 50)
    }
    specials = rng.sample(["<s>", "ab", "b", "aab"], rng.randint(0, 3))
    rules = BpeRules(first_tokens=tuple(specials), **options)
    first, tokens, merges, _ = in_rounds(counts, rules, rng.randint(1, 100), tmp_path, monkeypatch)
    if {"continuing_subword_prefix", "end_of_word_suffix"} & set(options):
        specials = first  # the stock trainer numbers characters with affixes at random
    model = stock(Counter(counts).elements(), special_tokens=specials, **options)
    assert (tokens, merges) == (sorted(model["vocab"], key=model["vocab"].get), model["merges"])


@pytest.mark.parametrize("table_bytes", [1, 12, 1000])
def test_a_token_that_is_spelled_in_two_ways_ends_its_round(merging_here, tmp_path, monkeypatch, table_bytes):
    counts, options = {"xab": 9, "##ab": 3, "##a": 4, "##": 2}, {"vocab_size": 100, "continuing_subword_prefix": "##"}
    first, _, merges, count = in_rounds(
        counts, BpeRules(first_tokens=(), **options), table_bytes, tmp_path, monkeypatch
    )
    assert merges == stock(Counter(counts).elements(), special_tokens=first, **options)["merges"]
    assert count > 1


@pytest.mark.slow
def test_a_round_leaves_no_bucket_file_even_if_it_buckets_them_twice(merging_here, tmp_path, monkeypatch):
    rebucketed = []

    def run_here(context, ledger, name, task, receipt_key, ranges):
        rebucketed.append(ranges.size)
        return CompletedPass([task(buckets, UNLIMITED, lambda *_: None) for buckets in ranges], 0)

    monkeypatch.setattr("tokenmill.flows.sort.run_missing_partitions", run_here)
    monkeypatch.setattr("tokenmill.flows.training.words.RANGE_BYTES", 50)
    counts = Counter(" ".join(LINES).split())
    _, _, merges, _ = in_rounds(counts, BpeRules(first_tokens=(), vocab_size=120), 10**6, tmp_path, monkeypatch)
    assert merges == stock(counts.elements(), vocab_size=120)["merges"] != []
    assert rebucketed
    assert {path.suffix for path in tmp_path.glob(".tokenmill/parts/*")} == {".merges", ".json"}
    assert len(list(tmp_path.glob(".tokenmill/receipts/*"))) == 1


def test_a_stopped_run_goes_on_from_its_last_round_and_leaves_only_the_counts(
    merging_here, client, tmp_path, monkeypatch
):
    def train(name, **settings):
        settings |= {"vocab_size": 1200, "client": client, "quiet": True, "partition_size": "20KB"}
        return json.loads(tokenmill.train({"text": LINES}, output=tmp_path / name, **settings).to_str())["model"]

    merged = []

    def stopping_once(context, function, *sizes):
        merged.append(function())
        if len(merged) == 3:
            raise KeyboardInterrupt
        return merged[-1]

    monkeypatch.setattr(rounds, "run_in_merging_process", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        train("rounds", merge_table="3KB")
    status = describe_status(read_status(Folder(str(tmp_path / "rounds"))))
    assert f"2 rounds, with {merged[1].vocab_size:,} tokens so far" in status
    model = train("rounds", merge_table="4KB")
    assert merged[3].vocab_size > merged[1].vocab_size > merged[0].vocab_size
    options = {"special_tokens": ["<|endoftext|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    assert model == stock(LINES, pre_tokenizers.ByteLevel(False), vocab_size=1200, **options)
    assert {path.suffix for path in (tmp_path / "rounds/.tokenmill/parts").iterdir()} == {".arrow", ".json"}


def test_wordpiece_in_rounds_is_the_same_bytes_as_in_memory(merging_here, client, tmp_path):
    for name, table in (("rounds", "5KB"), ("whole", None)):
        settings = {"preset": "bert", "vocab_size": 800, "merge_table": table, "client": client, "quiet": True}
        tokenmill.train({"text": LINES}, output=tmp_path / name, **settings)
    assert (tmp_path / "rounds/tokenizer.json").read_bytes() == (tmp_path / "whole/tokenizer.json").read_bytes()


def test_sampling_and_rounds_exclude_each_other(out):
    with pytest.raises(InputError, match="Give one of them"):
        tokenmill.train({"text": LINES}, output=out, vocab_size=300, word_table="1MB", merge_table="1MB")
