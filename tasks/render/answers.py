"""What `--completion` and `--chosen` share: a prompt and its answers, each of which is text or messages."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from tokenmill.tasks.chat.conversation import ASSISTANT, USER, BadChat, Chat, Message
from tokenmill.tasks.chat.messages import MessageReader, parse_if_messages, read_chat_context
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.render.nested import as_text_or_messages
from tokenmill.tasks.render.protocol import Converter
from tokenmill.tasks.render.side_columns import SideColumns
from tokenmill.tasks.render.text_template import TextTemplate, parse_text_template
from tokenmill.tasks.sources.cells import as_text

TextOrMessages = str | list[Message]

# Counts of the records that stay texts, of the texts that their side columns make conversations, and of the others.
# They are only for checks, and no part of a summary.
FORMAT_COUNTS = PLAIN, WRAPPED, CONVERSATIONS = "plain_texts", "wrapped_texts", "conversations"


@dataclass(frozen=True)
class PromptAndAnswers:
    """Where a record has its prompt and its answers."""

    templates: Mapping[str, TextTemplate]  # by flag
    text_flags: frozenset[str]  # those that were given a template and no bare column, and so are never messages
    always_uses_template: bool  # `--chat-template` or `--system` was given, so texts become messages too
    side: SideColumns

    @classmethod
    def parse(cls, settings: Settings, answers: Mapping[str, str]) -> Self:
        """Parse `--prompt`, if it was given, and the flags of the answers."""
        tuning = settings.tuning
        given = dict(answers) if tuning.prompt is None else {"--prompt": tuning.prompt, **answers}
        templates = {flag: parse_text_template(flag, word) for flag, word in given.items()}
        prompt = templates["--prompt"].columns if "--prompt" in templates else []
        columns = [column for flag in answers for column in templates[flag].columns]
        return cls(
            templates,
            frozenset(flag for flag, word in given.items() if "{" in word),
            tuning.chat_template is not None or tuning.system is not None,
            SideColumns.parse(settings, prompt, columns),
        )

    @property
    def flags(self) -> dict[str, str]:
        """The columns to read, each with the flag that names it."""
        own = {column: flag for flag, template in self.templates.items() for column in template.columns}
        return own | {column: "--system" for column in self.side.inputs if column not in own}

    @property
    def inputs(self) -> dict[str, Converter]:
        """The columns to read, each with its converter."""
        texts = (*self.text_flags, "--system")
        return {name: as_text if flag in texts else as_text_or_messages for name, flag in self.flags.items()}

    def render(self, columns: Mapping[str, pa.StringArray]) -> list[pa.StringArray]:
        """An array for each flag, and then those of the side columns."""
        texts = [
            template.fill(columns) if flag == "--prompt" else template.fill_or_empty(columns)
            for flag, template in self.templates.items()
        ]
        return [*texts, *(columns[name] for name in SideColumns.ARRAYS)]

    def read(
        self, cells: Sequence[str], encoder: BatchEncoder
    ) -> tuple[Chat | None, TextOrMessages, list[TextOrMessages]]:
        """Read a record's context, its prompt and its answers. The context is None if the record stays plain text."""
        *own, tools, variables = cells
        reader = MessageReader(self.side.ignored)
        read = {flag: self._read_cell(flag, cell, reader) for flag, cell in zip(self.templates, own, strict=True)}
        prompt, answers = read.pop("--prompt", ""), list(read.values())
        context = read_chat_context(tools, variables, reader)
        if self.always_uses_template or not all(isinstance(part, str) for part in (prompt, *answers)):
            encoder.add_counts(**{CONVERSATIONS: all(answers)})
            return context, prompt, answers
        is_wrapped = bool(context.messages or context.tools)
        if is_wrapped and not encoder.tokenizer_info.chat:
            name = "tools" if context.tools else "system"
            name = "history" if context.messages and context.messages[-1].role == ASSISTANT else name
            raise BadChat(
                f"the record has the column {name!r}, and the tokenizer has no chat template to write it",
                f"Pass --chat-template FILE, put the column in --prompt, or pass --ignore {name}",
            )
        encoder.add_counts(**{WRAPPED if is_wrapped else PLAIN: all(answers)})
        return context if is_wrapped else None, prompt, answers

    def _read_cell(self, flag: str, cell: str, reader: MessageReader) -> TextOrMessages:
        if flag in self.text_flags:
            return cell
        what = repr(self.templates[flag].columns[0])
        return cell if (value := parse_if_messages(cell, what)) is None else reader.read(value, what)


def check_formats_not_mixed(counts: Mapping[str, Any]) -> None:
    """Raise InputError if some records of plain texts have gone through the chat template, and others have not."""
    if counts.get(PLAIN) and counts.get(WRAPPED):
        raise InputError(
            "Some records have a system prompt, a history or tools, which only a chat template can write, and others "
            "are plain texts.",
            "To put all of them through the template, pass --chat-template default. To keep all of them as texts, name "
            "those columns with --ignore.",
        )


def warn_of_mixed_formats(counts: Mapping[str, Any]) -> Iterator[str]:
    """Warn if some records are messages and others are plain texts."""
    if counts.get(PLAIN) and counts.get(CONVERSATIONS):
        yield (
            "Some records hold messages and went through the chat template, while others are plain texts. "
            "To give all of them one format, pass --chat-template default."
        )


def join_prompt_and_answer(prompt: TextOrMessages, answer: TextOrMessages) -> tuple[list[Message], int]:
    """The conversation of a prompt and an answer, and how many of its messages are the prompt.

    Many datasets have the prompt by itself, and again at the start of the answer. It is taken once.
    """
    asked, said = as_messages(prompt, USER), as_messages(answer, ASSISTANT)
    questions, answers = [one.comparison_key for one in asked], [one.comparison_key for one in said]
    if isinstance(prompt, str):
        return (said, 0) if asked and questions[0] in answers else (asked + said, len(asked))
    for length in range(min(len(asked), len(said)), 0, -1):
        if questions[-length:] == answers[:length]:
            return asked + said[length:], len(asked)
    for end in range(len(asked) + 1, len(said) + 1) if asked else ():
        if answers[end - len(asked) : end] == questions:
            return said, end
    return asked + said, len(asked)


def as_messages(part: TextOrMessages, role: str) -> list[Message]:
    """Messages as they are, and a text as a message of this role."""
    if isinstance(part, str):
        return [Message(role, part)] if part else []
    return part
