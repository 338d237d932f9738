"""The task of `compare`: encode one partition with each tokenizer, and count."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.tasks.common.arrays import Bools, string_buffers
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory, thread_cached
from tokenmill.tasks.encode.config import BYTE_TOKENS, bytes_to_byte_level, has_byte_level, read_vocab
from tokenmill.tasks.encode.encoder import TextEncoder
from tokenmill.tasks.encode.tokenizer_info import TokenizerInfo
from tokenmill.tasks.pipeline.reader import RENDERED, RecordReader
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.sources.partition import Partition

IS_SPACE = np.isin(np.arange(256), list(b" \t\n\r\f\v"))


class ComparedTokenizer(NamedTuple):
    """A tokenizer to measure, and the path of its `tokenizer.json`."""

    facts: TokenizerInfo
    path: Path


@dataclass
class TokenCounts:
    """What one tokenizer has made of some text."""

    is_used: Bools  # by id
    text_bytes: int = 0
    words: int = 0
    tokens: int = 0
    fallback_tokens: int = 0
    unknown_tokens: int = 0

    def add(self, other: "TokenCounts") -> None:
        """Count more text."""
        self.is_used |= other.is_used
        self.text_bytes += other.text_bytes
        self.words += other.words
        self.tokens += other.tokens
        self.fallback_tokens += other.fallback_tokens
        self.unknown_tokens += other.unknown_tokens


def measure_partition(
    spec: RecordSpec,
    tokenizers: Sequence[ComparedTokenizer],
    partition: Partition,
    memory: TaskMemory,
    report: ReportProgress,
) -> tuple[list[TokenCounts], dict[str, int]]:
    """Each tokenizer's usage, and the records that were skipped, by reason."""
    loaded = thread_cached([one.facts.digest for one in tokenizers], lambda: list(map(_load_encoder, tokenizers)))
    usages = [TokenCounts(np.zeros(one.facts.vocab_size, np.bool_)) for one in tokenizers]
    reader = RecordReader(partition, spec, memory, on_read=lambda done_bytes: report(done_bytes, 0))
    for batch in reader.batches():
        for texts in (batch[f"{RENDERED}{number}"] for number in range(spec.renderer.sequence_count)):
            encoded = [encoder.encode(texts, "uint32", memory) for encoder, _ in loaded]
            if refused := {row: cause for one in encoded for row, cause in one.refused.items()}:
                reader.reject_rows(batch, refused)
                texts = texts.filter(~np.isin(np.arange(len(texts)), list(refused)))
                encoded = [encoder.encode(texts, "uint32", memory) for encoder, _ in loaded]
            text_bytes, words = len(string_buffers(texts)[0]), _word_count(texts)
            for usage, (tokens, _), (_, is_fallback), one in zip(usages, encoded, loaded, tokenizers, strict=True):
                counts = np.bincount(tokens.ids, minlength=len(is_fallback))
                unknown = int(counts[one.facts.unknown[1]]) if one.facts.unknown else 0
                fallback = int(counts[is_fallback].sum())
                usage.add(TokenCounts(counts > 0, text_bytes, words, len(tokens.ids), fallback, unknown))
    return usages, dict(reader.skipped)


def _load_encoder(tokenizer: ComparedTokenizer) -> tuple[TextEncoder, Bools]:
    """The encoder, and by id whether a token is the unknown one or a single byte of a longer character."""
    facts, saved = tokenizer.facts, tokenizer.path.read_bytes()
    config, is_fallback = orjson.loads(saved), np.zeros(facts.vocab_size, np.bool_)
    tokens = [*BYTE_TOKENS][128:] if config["model"].get("byte_fallback") else []
    tokens += [bytes_to_byte_level(bytes([byte])) for byte in range(128, 256)] if has_byte_level(config) else []
    tokens += [facts.unknown[0]] if facts.unknown else []
    vocab = read_vocab(config)
    is_fallback[[vocab[token] for token in tokens if token in vocab]] = True
    del config, vocab
    return TextEncoder(saved, facts.engine, split_special=facts.split_special, has_small_cache=True), is_fallback


def _word_count(texts: pa.StringArray) -> int:
    """A word is what lies between ASCII whitespace."""
    data, offsets = string_buffers(texts)
    is_space = IS_SPACE[data]
    follows_space = np.roll(is_space, 1)
    follows_space[offsets[offsets < len(data)]] = True
    return int(np.count_nonzero(follows_space > is_space))
