"""The stages from text to words, chained for one tokenizer. Encoding and training both go through here."""

from collections.abc import Callable
from functools import partial

from tokenmill.tasks.common.arrays import Bytes, Ints
from tokenmill.tasks.encode.compiled.added_tokens import build_added_tokens, split_at_added_tokens
from tokenmill.tasks.encode.compiled.normalize import Normalizer
from tokenmill.tasks.encode.compiled.recipe import StageCall, StagePlan
from tokenmill.tasks.encode.compiled.rewrite import insert_space_marks, replace_matches, strip_whitespace
from tokenmill.tasks.encode.compiled.spans import Spans, spans_from_texts
from tokenmill.tasks.encode.compiled.split import split_before_mark, split_by_char_class, split_by_rule
from tokenmill.tasks.encode.compiled.token_offsets import map_bytes_to_characters
from tokenmill.tasks.encode.config import TokenizerJson, flatten_steps, group_added_tokens
from tokenmill.tasks.encode.reference import build_normalizer

Stage = Callable[[Spans], Spans]

STAGE_FUNCTIONS: dict[str, Callable[..., Spans]] = {
    "insert_space_marks": insert_space_marks,
    "strip_whitespace": strip_whitespace,
    "replace_matches": replace_matches,
    "split_by_rule": split_by_rule,
    "split_by_char_class": split_by_char_class,
    "split_before_mark": split_before_mark,
}


class TextToWordStages:
    """A recipe's stages in order, with those that find the tokenizer's added tokens. It may trace origins too."""

    def __init__(
        self, config: TokenizerJson, recipe: StagePlan, *, split_special: bool = False, is_traced: bool = False
    ) -> None:
        stage_of = partial(_build_stage, is_traced=is_traced)
        self._is_traced = is_traced
        raw, normalized = (
            [partial(split_at_added_tokens, build_added_tokens(tokens, split_special=split_special))] if tokens else []
            for tokens in group_added_tokens(config, build_normalizer(flatten_steps(config["normalizer"])))
        )
        self._stages: list[Stage] = [
            *raw,
            *map(stage_of, recipe.normalizing),
            *normalized,
            *map(stage_of, recipe.splitting),
        ]

    def words(self, data: Bytes, offsets: Ints) -> Spans:
        """The words and added tokens of some texts, with an END after each text."""
        spans = spans_from_texts(data, offsets)
        if self._is_traced:
            spans = spans._replace(origins=map_bytes_to_characters(spans.text))
        return self.apply(spans)

    def apply(self, spans: Spans) -> Spans:
        """Pass spans through the stages."""
        for stage in self._stages:
            spans = stage(spans)
        return spans


def _build_stage(step: StageCall, *, is_traced: bool) -> Stage:
    if step.stage == "normalize":
        return Normalizer(**step.options, is_traced=is_traced)
    return partial(STAGE_FUNCTIONS[step.stage], **step.options)
