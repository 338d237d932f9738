"""The stages from text to words, chained for one tokenizer. Encoding and training both go through here."""

from collections.abc import Callable
from functools import partial

from tokenmill.tasks.arrays import Bytes, Ints
from tokenmill.tasks.encode.compiled.added import build_added, find_added
from tokenmill.tasks.encode.compiled.normalize import Normalizer
from tokenmill.tasks.encode.compiled.recipe import Recipe, StageCall
from tokenmill.tasks.encode.compiled.rewrite import mark_spaces, strip
from tokenmill.tasks.encode.compiled.spans import Spans, whole
from tokenmill.tasks.encode.compiled.split import split_before, split_words
from tokenmill.tasks.encode.config import Config, added_spellings, steps_of
from tokenmill.tasks.encode.reference import normalizer_of

Stage = Callable[[Spans], Spans]

FUNCTIONS: dict[str, Callable[..., Spans]] = {
    "mark_spaces": mark_spaces,
    "strip": strip,
    "split_words": split_words,
    "split_before": split_before,
}


class Stages:
    """A recipe's stages in order, with those that find the tokenizer's added tokens."""

    def __init__(self, config: Config, recipe: Recipe, *, split_special: bool = False) -> None:
        raw, normalized = (
            [partial(find_added, build_added(tokens, split_special=split_special))] if tokens else []
            for tokens in added_spellings(config, normalizer_of(steps_of(config["normalizer"])))
        )
        self._stages: list[Stage] = [
            *raw,
            *map(_stage_of, recipe.normalizing),
            *normalized,
            *map(_stage_of, recipe.splitting),
        ]

    def words(self, data: Bytes, offsets: Ints) -> Spans:
        """The words and added tokens of some texts, with an END after each text."""
        spans = whole(data, offsets)
        for stage in self._stages:
            spans = stage(spans)
        return spans


def _stage_of(step: StageCall) -> Stage:
    return Normalizer(**step.options) if step.stage == "normalize" else partial(FUNCTIONS[step.stage], **step.options)
