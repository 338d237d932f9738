"""Make a tokenizer give each of a list of words the space that the word would have in running text."""

from typing import Any

from tokenmill.tasks.encode.config import Config, has_byte_level, steps_of
from tokenmill.tasks.encode.reference import build_normalizer, build_pre_tokenizer


def add_prefix_space(config: Config) -> dict[str, Any]:
    """A parsed `tokenizer.json` that starts each text with a space, if the given one would glue words together.

    For GPT-2 and RoBERTa, that is what transformers makes with `add_prefix_space=True`.
    """
    if not (has_byte_level(config) or config["model"].get("byte_fallback")) or not _loses_word_spaces(config):
        return dict(config)
    splitter, processor = config["pre_tokenizer"], config["post_processor"]
    if splitter and splitter["type"] == "ByteLevel":
        if processor and "add_prefix_space" in processor:  # it trims the offsets by that
            processor = processor | {"add_prefix_space": True}
        return {**config, "pre_tokenizer": splitter | {"add_prefix_space": True}, "post_processor": processor}
    # After a Split, ByteLevel's own option would put a space before every piece of a word, as in " don 't".
    space = build_normalizer(steps_of(config["normalizer"])).normalize_str("a b")[-2]  # Gemma has made it a ▁ by then
    prefix = {"type": "Metaspace", "replacement": space, "prepend_scheme": "always", "split": False}
    return {**config, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [prefix, *steps_of(splitter)]}}


def _loses_word_spaces(config: Config) -> bool:
    """Whether the model gets the space between two words of a text, and none if each word comes by itself."""
    normalizer = build_normalizer(steps_of(config["normalizer"]))
    splitter = build_pre_tokenizer(steps_of(config["pre_tokenizer"]))

    def spell(text: str) -> str:
        return "".join(piece for piece, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))

    return spell("a b") != spell("a") + spell("b")
