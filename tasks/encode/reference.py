"""The reference engine: `tokenizers` itself. It takes every tokenizer, at about 2 MB/s."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import AddedToken, Tokenizer, models

from tokenmill.tasks.common.arrays import Bools, Bytes, Ints, Tokens, lengths_to_offsets
from tokenmill.tasks.common.errors import tokenizer_errors
from tokenmill.tasks.encode.config import TokenizerJson, flatten_steps
from tokenmill.tasks.encode.protocol import AlignedTokens

EMPTY_MODEL = {"type": "WordLevel", "vocab": {}, "unk_token": ""}

# A model that knows nothing gives each word whole, as an unknown token with the id 0.
WHOLE_WORD_MODEL = {"type": "Unigram", "vocab": [["\0word\0", 0.0]], "unk_id": 0}
BPE_OPTIONS = ("unk_token", "end_of_word_suffix", "fuse_unk", "byte_fallback", "ignore_merges")


def load_reference(config: TokenizerJson) -> Tokenizer:
    """Load a parsed `tokenizer.json` into `tokenizers`, with exactly the scores that were saved.

    The library's own parser is off by a bit in a quarter of a Unigram's scores, and that breaks ties between
    segmentations the other way. So such a model is built from the scores as Python parsed them.
    """
    model = config["model"]
    if model["type"] != "Unigram":
        return Tokenizer.from_buffer(orjson.dumps(config))
    tokenizer = Tokenizer.from_buffer(orjson.dumps({**config, "model": EMPTY_MODEL, "added_tokens": []}))
    tokenizer.model = models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])
    added = [{key: value for key, value in token.items() if key != "id"} for token in config["added_tokens"]]
    tokenizer.add_tokens([AddedToken(**token) for token in added])
    return tokenizer


def build_normalizer(steps: Sequence[TokenizerJson]) -> Any:
    """The `tokenizers` normalizer that runs these steps in order."""
    normalizer = {"type": "Sequence", "normalizers": steps}
    return Tokenizer.from_buffer(orjson.dumps({"model": EMPTY_MODEL, "normalizer": normalizer})).normalizer


def build_pre_tokenizer(steps: Sequence[TokenizerJson]) -> Any:
    """The `tokenizers` pre-tokenizer that runs these steps in order."""
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return Tokenizer.from_buffer(orjson.dumps({"model": EMPTY_MODEL, "pre_tokenizer": pre_tokenizer})).pre_tokenizer


def find_tokens_normalized_away(config: TokenizerJson) -> list[str]:
    """The added tokens that normalize to nothing.

    The library finds such a token between any two bytes. So it encodes ASCII a letter at a time, and fails on the rest.
    """
    tokens = [token["content"] for token in config["added_tokens"] if token["normalized"]]
    if not tokens:
        return []
    normalizer = build_normalizer(flatten_steps(config["normalizer"]))
    return [token for token in tokens if not normalizer.normalize_str(token)]


class ReferenceEngine:
    """Encodes with the `tokenizers` library, from a parsed `tokenizer.json`."""

    def __init__(self, config: TokenizerJson, *, split_special: bool) -> None:
        self._tokenizer = load_reference(config)
        self._tokenizer.encode_special_tokens = split_special
        self._tokenizer.post_processor = None  # it could trim the offsets
        self._remedy = "Check that its model has an unknown token."
        if vanishing := find_tokens_normalized_away(config):
            self._remedy = f"Its added token {vanishing[0]!a} normalizes to nothing. Remove that token."

    def encode(self, data: Bytes, offsets: Ints) -> Tokens:
        """The ids of each text, with no special tokens around them."""
        return _concatenate_ids(self._encode_texts(self._tokenizer.encode_batch_fast, data, offsets))

    def align(self, data: Bytes, offsets: Ints) -> AlignedTokens:
        """Encode each text, and give each token's character offsets and word number."""
        encodings = self._encode_texts(self._tokenizer.encode_batch, data, offsets)
        bounds = np.fromiter(chain.from_iterable(chain.from_iterable(one.offsets for one in encodings)), np.int32)
        words = np.fromiter(chain.from_iterable(one.word_ids for one in encodings), np.int32)
        return AlignedTokens(_concatenate_ids(encodings), np.column_stack([bounds.reshape(-1, 2), words]))

    def build_word_encoder(self, words: Sequence[str]) -> Callable[[str], list[int]]:
        """A function from any of these pre-tokenized words to its ids."""
        return lambda word: [token.id for token in self._tokenizer.model.tokenize(word)]

    def _encode_texts(self, encode_batch: Callable[..., list[Any]], data: Bytes, offsets: Ints) -> list[Any]:
        buffer = data.tobytes()
        texts = [buffer[start:end].decode() for start, end in pairwise(offsets.tolist())]
        with tokenizer_errors("The tokenizer cannot encode this corpus: {}.", self._remedy):
            return encode_batch(texts, add_special_tokens=False)


def _concatenate_ids(encodings: Sequence[Any]) -> Tokens:
    ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.uint32)
    return Tokens(ids, lengths_to_offsets([len(encoding) for encoding in encodings]))


def build_word_splitting_tokenizer(config: TokenizerJson, *, split_special: bool = False) -> Tokenizer:
    """Build a tokenizer with every step but the model, so that it gives whole words and added tokens."""
    tokenizer = Tokenizer.from_buffer(orjson.dumps({**config, "model": WHOLE_WORD_MODEL, "post_processor": None}))
    tokenizer.encode_special_tokens = split_special
    return tokenizer


class LowMemoryReference:
    """Encodes short texts with `tokenizers`, without its whole vocabulary in memory.

    `tokenizers` takes about 1 KB for each token, which is more than all the rest of a worker for today's vocabularies.
    But a text can only get the tokens that it spells, so each text gets a model with just those. This works only for a
    tokenizer that the compiled engine covers.
    """

    def __init__(self, config: TokenizerJson, steps: Tokenizer) -> None:
        model = config["model"]
        self._steps = steps
        self._added = {steps.token_to_id(token["content"]): token["id"] for token in config["added_tokens"]}
        self._options = {name: value for name, value in model.items() if name not in ("vocab", "merges")}
        if model["type"] == "Unigram":
            tokens = [piece for piece, _ in model["vocab"]]
            self._ids, self._scores = np.arange(len(tokens)), np.array([score for _, score in model["vocab"]])
        else:
            tokens, self._ids = list(model["vocab"]), np.array(list(model["vocab"].values()))
        places = {token: place for place, token in enumerate(tokens)} if model["type"] == "BPE" else {}
        merged = (places[token] for left, right in model.get("merges", ()) for token in (left, right, left + right))
        self._merges = np.fromiter(merged, np.int32).reshape(-1, 3)
        self._tokens, self._longest_token = pa.array(tokens, pa.string()), max(map(len, tokens))
        self._is_always_kept = self._find_always_kept_tokens()
        self._suffix = model.get("end_of_word_suffix") or ""
        drops_letters = model["type"] == "BPE" and not model["unk_token"]
        self._letters = {token for token in tokens if len(token) <= 1 + len(self._suffix)} if drops_letters else None

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with no special tokens around them."""
        words = self._steps.encode(text, add_special_tokens=False)
        model = self.build_word_encoder(words.tokens)
        each = zip(words.tokens, words.ids, strict=True)
        return [token_id for word, added in each for token_id in ([self._added[added]] if added else model(word))]

    def build_word_encoder(self, words: Sequence[str]) -> Callable[[str], list[int]]:
        """A function from any of these pre-tokenized words to its ids."""
        spellings = {*words, *map(self._drop_unknown_letters, words)}
        spelled = pa.array(set(chain.from_iterable(map(self._list_candidate_tokens, spellings))), pa.string())
        return self._build_reduced_model(self._is_always_kept | np.asarray(pc.is_in(self._tokens, spelled)))

    def _find_always_kept_tokens(self) -> Bools:
        """Mark the tokens that a text can get unspelled, and the one that sets a Unigram's unknown score."""
        is_kept: Bools = np.array(pc.match_substring(self._tokens, "<0x"))
        if unknown := self._options.get("unk_token"):
            is_kept |= np.asarray(pc.match_substring(self._tokens, unknown))
        if self._options["type"] == "Unigram":
            is_kept[[self._options["unk_id"] or 0, int(self._scores.argmin())]] = True
        return is_kept

    def _drop_unknown_letters(self, word: str) -> str:
        """Drop the letters that a BPE with no unknown token lacks, as it does, so that their neighbours can merge."""
        if self._letters is None:
            return word
        tokens = [*word[:-1], word[-1:] + self._suffix]
        return "".join(token[:1] for token in tokens if token in self._letters)

    def _list_candidate_tokens(self, word: str) -> Iterator[str]:
        """Every token that could stand for a part of the word."""
        prefix = self._options.get("continuing_subword_prefix")
        for start in range(len(word)):
            parts = [word[start:end] for end in range(start + 1, min(start + self._longest_token, len(word)) + 1)]
            yield from parts
            if prefix:
                yield from (prefix + part for part in parts)
            if self._suffix:
                yield word[start:] + self._suffix

    def _build_reduced_model(self, is_kept: Bools) -> Callable[[str], list[int]]:
        """A function from a word to its ids, by a model that has only these tokens."""
        options, places = self._options, np.flatnonzero(is_kept)
        tokens, ids = self._tokens.take(places).to_pylist(), self._ids[places].tolist()
        vocab = {token: number for number, token in enumerate(tokens)}
        model: Any
        if options["type"] == "Unigram":
            unknown = None if options["unk_id"] is None else ids.index(options["unk_id"])
            pieces = list(zip(tokens, self._scores[places].tolist(), strict=True))
            model = models.Unigram(pieces, unknown, options["byte_fallback"])
        elif options["type"] == "BPE":
            pairs = self._tokens.take(self._merges[is_kept[self._merges].all(axis=1), :2].ravel()).to_pylist()
            given = {name: options[name] for name in BPE_OPTIONS if options[name]}
            model = models.BPE(vocab, list(zip(pairs[::2], pairs[1::2], strict=True)), **given)
        else:
            model = Tokenizer.from_buffer(orjson.dumps({"model": {**options, "vocab": vocab}})).model
        return lambda word: [ids[token.id] for token in model.tokenize(word)]
