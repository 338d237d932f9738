"""The stages, chained for one tokenizer."""

from collections.abc import Callable
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from tokenmill.tasks.arrays import Bytes, Ints, Tokens
from tokenmill.tasks.encode.compiled.added import build_added, find_added
from tokenmill.tasks.encode.compiled.bpe import build_bpe, encode_bpe
from tokenmill.tasks.encode.compiled.normalize import build_char_map, normalize
from tokenmill.tasks.encode.compiled.recipe import recipe_of
from tokenmill.tasks.encode.compiled.spans import Spans, whole
from tokenmill.tasks.encode.compiled.split import prefix_space, split_words
from tokenmill.tasks.encode.compiled.word_cache import Model, WordCache
from tokenmill.tasks.encode.compiled.wordpiece import build_wordpiece, encode_wordpiece
from tokenmill.tasks.encode.config import Config, added_spellings

Stage = Callable[[Spans], Spans]


class CompiledEngine:
    def __init__(self, config: Config, reference: Tokenizer) -> None:
        self._stages = _stages_of(config, reference)
        self._cache = WordCache(_model_of(config["model"]))

    def encode(self, data: Bytes, offsets: Ints) -> Tokens:
        spans = whole(data, offsets)
        for stage in self._stages:
            spans = stage(spans)
        return self._cache.encode(spans)

    def warm_up(self) -> None:
        """Kernels compile when they are first called."""
        self.encode(np.frombuffer(b"a", np.uint8), np.array([0, 1]))


def _stages_of(config: Config, reference: Tokenizer) -> list[Stage]:
    recipe, normalizer = recipe_of(config), reference.normalizer
    raw, normalized = added_spellings(config, normalizer)
    stages: list[Stage] = []
    if raw:
        stages.append(partial(find_added, build_added(raw, split_special=reference.encode_special_tokens)))
    if normalizer:
        stages.append(partial(normalize, build_char_map(normalizer), normalizer))
    if normalized:
        stages.append(partial(find_added, build_added(normalized, split_special=reference.encode_special_tokens)))
    if recipe.prefix_space:
        stages.append(prefix_space)
    return [*stages, partial(split_words, recipe.scanner)]


def _model_of(model: Config) -> Model:
    if model["type"] == "BPE":
        return partial(encode_bpe, build_bpe(model))
    return partial(encode_wordpiece, build_wordpiece(model))
