"""The compiled engine: the stages that lead to words, and a model behind a cache."""

from functools import partial

import numpy as np

from tokenmill.tasks.arrays import Bytes, Ints, Tokens
from tokenmill.tasks.encode.cache import compiling
from tokenmill.tasks.encode.compiled.bpe import build_bpe, encode_bpe
from tokenmill.tasks.encode.compiled.recipe import kernels_of, recipe_of
from tokenmill.tasks.encode.compiled.stages import Stages
from tokenmill.tasks.encode.compiled.unigram import build_unigram, encode_unigram
from tokenmill.tasks.encode.compiled.word_cache import Model, WordCache
from tokenmill.tasks.encode.compiled.wordpiece import build_wordpiece, encode_wordpiece
from tokenmill.tasks.encode.config import Config, dtype_for, ends_in_bytes, vocab_of


class CompiledEngine:
    """Encodes with Numba kernels. Building one compiles them, unless they are cached."""

    def __init__(self, config: Config, *, split_special: bool = False) -> None:
        with compiling(kernels_of(config)):
            self._stages = Stages(config, recipe_of(config), split_special=split_special)
            self._cache = WordCache(_model_of(config), dtype_for(vocab_of(config).values()))
            self.encode(np.frombuffer(b"a", np.uint8), np.array([0, 1]))  # kernels compile when they are first called

    def encode(self, data: Bytes, offsets: Ints) -> Tokens:
        """The ids of each text, with no special tokens around them."""
        return self._cache.encode(self._stages.words(data, offsets), len(offsets) - 1)


def _model_of(config: Config) -> Model:
    model = config["model"]
    if model["type"] == "BPE":
        return partial(encode_bpe, build_bpe(model, is_byte_level=ends_in_bytes(config)))
    if model["type"] == "Unigram":
        return partial(encode_unigram, build_unigram(model))
    return partial(encode_wordpiece, build_wordpiece(model))
