"""From the selected words to the tokenizer's files. This runs in a process of its own."""

from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.tasks.dataset.parts import open_part, parts_ending, read_json_part
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.summary import Trained
from tokenmill.tasks.encode.cache import compiling
from tokenmill.tasks.encode.config import Config
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.vocab.alphabet import alphabet_of
from tokenmill.tasks.vocab.assemble import assemble, flaws_of
from tokenmill.tasks.vocab.blueprint import Blueprint, Rules, words_are_bytes
from tokenmill.tasks.vocab.cells import cells_of
from tokenmill.tasks.vocab.merge import merge
from tokenmill.tasks.vocab.select import census_of
from tokenmill.tasks.vocab.splitter import Splitter
from tokenmill.tasks.vocab.word_counts import WordCounts


def train(
    blueprint: Blueprint,
    folder: Folder,
    selection: Receipt,
    unit: int,
    samples: Mapping[str, list[str]],
    scratch: Path,
    report: Callable[[int], None],
) -> Trained:
    """Train on the selected words, leave the tokenizer's files in `scratch`, and return the facts for the summary."""
    words, chars = (parts_ending(selection["parts"], suffix)[0] for suffix in (".arrows", ".json"))
    found, as_bytes = read_json_part(folder, chars), words_are_bytes(blueprint.splitting)
    alphabet = alphabet_of(blueprint.rules, np.array(found["chars"]), np.array(found["counts"]), as_bytes=as_bytes)
    size = selection["counts"]["kept_bytes"] + selection["counts"]["kept_words"]
    with open_part(folder, words) as handle:
        cells = cells_of(pa.ipc.open_stream(handle), size, alphabet.ids, as_bytes=as_bytes)
    tokens, merges = merge(cells, alphabet.tokens, blueprint.rules, unit, report)
    del cells
    tokenizer = assemble(blueprint, tokens, merges, scratch)
    return {
        "vocab_size": tokenizer.get_vocab_size(),
        "alphabet_size": len(alphabet.tokens),
        "merges": len(merges),
        "bytes_per_token": {name: _bytes_per_token(tokenizer, texts) for name, texts in samples.items()},
        "warnings": list(flaws_of(blueprint, tokens)),
    }


def _bytes_per_token(tokenizer: Tokenizer, texts: list[str]) -> float | None:
    """The excerpts were drawn by the byte, so it is their tokens per byte that average to the whole's."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    texts = [text for text in texts if text]
    try:
        rates = [len(tokenizer.encode(text, add_special_tokens=False)) / len(text.encode()) for text in texts]
    except Exception:  # for want of an unknown token, which has its own warning
        return None
    return round(1 / fmean(rates), 3) if any(rates) else None


def warm_up(splitting: Config, engine: str) -> None:
    """Train on a few letters, since kernels compile when they are first called."""
    with compiling((splitting, engine)):
        _train_on_letters(splitting, engine)


def _train_on_letters(splitting: Config, engine: str) -> None:
    table, as_bytes = WordCounts(100, 1000), words_are_bytes(splitting)
    for words in Splitter(splitting, engine).words(np.frombuffer(b"abab", np.uint8), np.array([0, 4]), np.ones(1, int)):
        table.add(*words)
    census, rules = census_of(as_bytes, pa.Table.from_batches([table.as_batch()])), Rules(100, ())
    alphabet = alphabet_of(rules, census.chars, census.char_counts, as_bytes=as_bytes)
    cells = cells_of([table.as_batch()], 1000, alphabet.ids, as_bytes=as_bytes)
    merge(cells, alphabet.tokens, rules, 1, lambda _: None, most_pairs=4)
