"""What `--completion` and `--chosen` share: a prompt and its answers, each of which is text or messages."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.arrays import Flags, Ints, Tokens, TokenValues, offsets_of
from tokenmill.tasks.chat.messages import ASSISTANT, USER, Message, are_messages, messages_of
from tokenmill.tasks.encode.facts import TokenizerFacts
from tokenmill.tasks.render.masks import PASSED_ON
from tokenmill.tasks.render.nested import as_text_or_json
from tokenmill.tasks.render.protocol import Converter
from tokenmill.tasks.render.text import TextTemplate, parse_template
from tokenmill.tasks.shape.columns import IGNORED_LABEL, IS_ADDED, LABELS, NO_WORD, WORDS

Part = str | list[Message]


@dataclass(frozen=True)
class Exchange:
    """Where a record has its prompt and its answers."""

    templates: Mapping[str, TextTemplate]  # by flag
    is_always_chat: bool  # `--chat-template` was given, so texts become messages too

    @property
    def inputs(self) -> dict[str, Converter]:
        """The columns to read."""
        return dict.fromkeys(self.flags, as_text_or_json)

    @property
    def flags(self) -> dict[str, str]:
        """The flag that names each of those."""
        return {column: flag for flag, template in self.templates.items() for column in template.columns}

    def render(self, columns: Mapping[str, pa.StringArray]) -> list[pa.StringArray]:
        """An array for each flag, and then those that are passed on to a chat template."""
        texts = [_filled(template, columns, is_answer=flag != "--prompt") for flag, template in self.templates.items()]
        return [*texts, *(columns[name] for name in PASSED_ON)]

    def parts_of(self, cells: Sequence[str]) -> list[Part]:
        """A record's prompt and answers: all text, or all messages. With no `--prompt`, the prompt is empty."""
        parts = list(map(_part_of, cells))
        prompt, *answers = parts if "--prompt" in self.templates else ["", *parts]
        if not self.is_always_chat and all(isinstance(part, str) for part in parts):
            return [prompt, *answers]
        conversations = [_as_messages(answer, ASSISTANT) for answer in answers]
        # Many datasets have the prompt as text, and again as the start of each answer's conversation.
        is_repeated = all(messages and messages[0]["role"] != ASSISTANT for messages in conversations)
        return [[] if is_repeated and isinstance(prompt, str) else _as_messages(prompt, USER), *conversations]


def exchange_of(flags: Mapping[str, str | None], *, is_always_chat: bool) -> Exchange:
    """Parse the values of these flags, less those that were not given."""
    return Exchange(
        {flag: parse_template(flag, word) for flag, word in flags.items() if word is not None}, is_always_chat
    )


def _filled(template: TextTemplate, columns: Mapping[str, pa.StringArray], *, is_answer: bool) -> pa.StringArray:
    """An answer whose columns are all empty is none, whatever its template puts around them."""
    texts = template.fill(columns)
    sizes = np.sum([pc.binary_length(columns[name]) for name in template.columns], axis=0)
    return pc.if_else(sizes > 0, texts, "") if is_answer and not sizes.all() else texts


def _part_of(cell: str) -> Part:
    if cell.startswith("["):
        with suppress(ValueError):
            if are_messages(value := orjson.loads(cell)):
                return messages_of(value)
    return cell


def _as_messages(part: Part, role: str) -> list[Message]:
    if isinstance(part, str):
        return [{"role": role, "content": part}] if part else []
    return part


def with_special_tokens(
    texts: TokenValues, facts: TokenizerFacts, is_plain: Flags, *, ends: bool = True, trains_all: bool = False
) -> TokenValues:
    """Put the tokenizer's special tokens around the plain texts, and with `ends` the EOS of `--append-eos`.

    A chat template writes its own. Those after a text are trained if its last token is.
    """
    tokens, place = texts.tokens, [slot.sequence for slot in facts.template].index(0)
    before, after = (
        [slot.token_id for slot in slots] for slots in (facts.template[:place], facts.template[place + 1 :])
    )
    appends = ends and facts.appended_eos_id is not None and after[-1:] != [facts.appended_eos_id]
    added = np.array([*before, *after, *[facts.appended_eos_id] * appends], np.int32)
    is_after = np.arange(len(added)) >= len(before)
    is_wanted = np.outer(is_plain, np.ones(len(added), np.bool_))
    if appends:
        is_wanted[:, -1] &= last_values(tokens, tokens.ids) != facts.appended_eos_id
    if not is_wanted.any():
        return texts

    places = np.where(is_after, tokens.offsets[1:, None], tokens.offsets[:-1, None])[is_wanted]
    ids = np.broadcast_to(added, is_wanted.shape)[is_wanted]
    fills: dict[str, Ints | int] = {WORDS: NO_WORD, IS_ADDED: 1}
    if LABELS.kind in texts.values:
        ends_trained = last_values(tokens, texts.values[LABELS.kind]) != IGNORED_LABEL
        is_trained = np.outer(ends_trained, is_after | trains_all)
        fills[LABELS.kind] = np.where(is_trained[is_wanted], ids, IGNORED_LABEL)
    values = {**texts.values, IS_ADDED: np.zeros(len(tokens.ids), np.int8)}
    return TokenValues(
        Tokens(np.insert(tokens.ids, places, ids), offsets_of(tokens.lengths + is_wanted.sum(axis=1))),
        {name: np.insert(array, places, fills.get(name, 0)) for name, array in values.items()},
    )


def last_values(tokens: Tokens, values: Ints) -> Ints:
    """The value of each text's last token, or IGNORED_LABEL for a text that has none."""
    lasts, has_tokens = np.full(len(tokens.lengths), IGNORED_LABEL), tokens.lengths > 0
    lasts[has_tokens] = values[tokens.offsets[1:][has_tokens] - 1]
    return lasts


def unended(answers: Tokens, facts: TokenizerFacts, is_plain: Flags) -> int:
    """How many plain answers do not end in the EOS token, so that they would not teach a model to stop."""
    return int(np.count_nonzero(is_plain & (answers.lengths > 0) & (last_values(answers, answers.ids) != facts.eos_id)))
