"""The compiled engine: the stages that lead to words, and a model behind a cache."""

from functools import partial

import numpy as np

from tokenmill.tasks.common.arrays import Bytes, Ints, Tokens
from tokenmill.tasks.encode.cache import compile_lock
from tokenmill.tasks.encode.compiled.bpe import build_bpe, encode_bpe
from tokenmill.tasks.encode.compiled.recipe import describe_needed_kernels, plan_encoding_stages, plan_word_stages
from tokenmill.tasks.encode.compiled.spans import pad_for_vector_loads
from tokenmill.tasks.encode.compiled.stages import TextToWordStages
from tokenmill.tasks.encode.compiled.token_offsets import align_tokens, build_token_lengths, find_first_characters
from tokenmill.tasks.encode.compiled.unigram import build_unigram, encode_unigram
from tokenmill.tasks.encode.compiled.word_cache import LARGE_CACHE, SMALL_CACHE, WordCache, WordModel
from tokenmill.tasks.encode.compiled.wordpiece import build_wordpiece, encode_wordpiece
from tokenmill.tasks.encode.config import TokenizerJson, choose_id_dtype, has_byte_level, read_vocab
from tokenmill.tasks.encode.protocol import AlignedTokens


class CompiledEngine:
    """Encodes with Numba kernels. Building one compiles them, unless they are cached."""

    def __init__(
        self,
        config: TokenizerJson,
        *,
        split_special: bool = False,
        is_aligned: bool = False,
        has_small_cache: bool = False,
    ) -> None:
        with compile_lock(describe_needed_kernels(config, is_aligned=is_aligned)):
            recipe = plan_encoding_stages(config)
            self._stages = TextToWordStages(config, recipe, split_special=split_special, is_traced=is_aligned)
            size = SMALL_CACHE if has_small_cache else LARGE_CACHE
            self._cache = WordCache(_build_model(config), choose_id_dtype(read_vocab(config).values()), *size)
            self._splits_for_cache = recipe != plan_word_stages(config)
            self._lengths = build_token_lengths(config) if is_aligned else None
            run = self.align if is_aligned else self.encode
            run(np.frombuffer(b"a", np.uint8), np.array([0, 1]))  # kernels compile when they are first called

    def encode(self, data: Bytes, offsets: Ints) -> Tokens:
        """The ids of each text, with no special tokens around them."""
        return self._cache.encode(self._stages.words(data, offsets), len(offsets) - 1)

    def align(self, data: Bytes, offsets: Ints) -> AlignedTokens:
        """Encode and align each text. Some starts may be UNSURE. The engine must be built with `is_aligned`."""
        assert self._lengths
        words = self._stages.words(data, offsets)
        span_offsets = np.zeros(len(words.starts) + 1, np.int32)
        tokens = self._cache.encode(words, len(offsets) - 1, span_offsets)
        firsts, alignment = np.empty(len(offsets) - 1, np.int32), np.empty((len(tokens.ids), 3), np.int32)
        find_first_characters(pad_for_vector_loads(data), offsets.astype(np.int32), firsts)
        align_tokens(self._lengths, words, Tokens(tokens.ids, span_offsets), firsts, self._splits_for_cache, alignment)
        return AlignedTokens(tokens, alignment)


def _build_model(config: TokenizerJson) -> WordModel:
    model = config["model"]
    if model["type"] == "BPE":
        return partial(encode_bpe, build_bpe(model, is_byte_level=has_byte_level(config)))
    if model["type"] == "Unigram":
        return partial(encode_unigram, build_unigram(model))
    return partial(encode_wordpiece, build_wordpiece(model))
