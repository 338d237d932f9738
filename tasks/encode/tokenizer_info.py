"""What a run needs to know of its tokenizer, so that the driver never has to hold one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import orjson
from tokenizers import Tokenizer

from tokenmill.tasks.chat.render_process import SubprocessChatRenderer
from tokenmill.tasks.chat.template import ChatTemplateSource
from tokenmill.tasks.common.errors import InputError, tokenizer_errors
from tokenmill.tasks.encode.config import TokenizerJson

# Memory of the loaded reference for each entry of its vocabulary, by model.
ENTRY_BYTES = {"BPE": 900, "Unigram": 1250}
OTHER_ENTRY_BYTES = 300
COMPILED_SHARE = 0.4  # of that, for the compiled engine's tables and what building them leaves behind
NO_ENGINE = "none"  # for ids that are given


class TemplateSlot(NamedTuple):
    """One place in a template: a text or a special token, with its type id."""

    sequence: int | None  # 0 or 1 for a text, None for a special token
    token_id: int
    type_id: int


Template = tuple[TemplateSlot, ...]

# No vocabulary has these, so they stand out among the special tokens.
PLACEHOLDER_IDS = {"a": 2**31 - 2, "b": 2**31 - 1}


def read_template(config: TokenizerJson, *, pair: bool, special_tokens: bool) -> Template:
    """The template of a tokenizer's post-processor, for one text or for a pair."""
    model = {"type": "WordLevel", "vocab": PLACEHOLDER_IDS, "unk_token": "a"}
    probe = Tokenizer.from_buffer(orjson.dumps({"model": model, "post_processor": config["post_processor"]}))
    with tokenizer_errors("The tokenizer's post-processor fails: {}.", "Check the special tokens in its template."):
        encoding = probe.encode("a", "b" if pair else None, add_special_tokens=special_tokens)
    sequences = {token_id: index for index, token_id in enumerate(PLACEHOLDER_IDS.values())}
    return tuple(
        TemplateSlot(sequences[token_id], 0, type_id)
        if token_id in sequences
        else TemplateSlot(None, token_id, type_id)
        for token_id, type_id in zip(encoding.ids, encoding.type_ids, strict=True)
    )


def build_template_around(before: Sequence[int], after: Sequence[int]) -> Template:
    """The template that puts these special tokens around one text."""
    return (
        *(TemplateSlot(None, token, 0) for token in before),
        TemplateSlot(0, 0, 0),
        *(TemplateSlot(None, token, 0) for token in after),
    )


@dataclass(frozen=True)
class TokenizerInfo:
    """A small description of a tokenizer: its hash, its special ids, its template and its engine."""

    digest: str
    vocab_size: int  # the largest id plus one
    dtype: str
    template: Template
    pad_id: int | None
    eos_id: int | None
    appended_eos_id: int | None  # if the run appends an EOS
    special_ids: tuple[int, ...]  # but for the unknown token, which the model also gives by itself
    unknown: tuple[str, int] | None
    split_special: bool
    engine: str
    engine_reason: str | None  # why it is the reference, if nobody asked for that
    reference_bytes: int  # the memory that it takes in `tokenizers`
    is_corrected: bool = False  # an earlier release could give other ids than the reference does, or lose a label
    unspaced_digest: str | None = None  # of the tokenizer as it was given, if --words has added the prefix space
    lacks_eos: bool = False  # the run would append one, and the tokenizer has none
    missing_tags: tuple[str, ...] = ()  # which the chat template writes, and which are not in the vocabulary
    leaves_answers_open: bool = False  # that template trains no token that ends a last answer
    is_aligned: bool = False  # the run needs to know where each token comes from
    target_template: Template | None = None  # under --target
    tgt_lang: str | None = None  # under --target, of a tokenizer for translation
    chat: ChatTemplateSource | None = None  # if the records may be conversations, and there is a template

    @property
    def resident_bytes(self) -> int:
        """The memory that the vocabulary takes in a worker. The compiled engine loads the reference only to align."""
        if self.engine != "compiled" or self.is_aligned:
            return self.reference_bytes
        return int(self.reference_bytes * COMPILED_SHARE)

    def chat_renderer(self) -> SubprocessChatRenderer:
        """The renderer for conversations. Raises InputError if this tokenizer cannot serve them."""
        if self.chat is None:
            raise InputError(
                "The records are conversations, and the tokenizer has no chat template.",
                "Use the tokenizer of an instruction-tuned model, or pass --chat-template FILE.",
            )
        if self.split_special:
            raise InputError("A chat template writes special tokens as text.", "Drop --split-special-tokens.")
        return SubprocessChatRenderer(self.chat)
