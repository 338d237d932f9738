"""The parts of a rendered conversation that are trained: each chosen turn, from after its header through its end."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from tokenmill.tasks.chat.frame import TurnFrame, frame_of
from tokenmill.tasks.chat.marks import BLOCK, Field, Mark, marked
from tokenmill.tasks.chat.messages import ASSISTANT, BadChat, Chat, Message
from tokenmill.tasks.chat.template import ChatSource, ChatTemplate

Span = tuple[int, int]  # in characters

MOST_FRAMES = 64  # one for each value of `chat_template_kwargs`
MARKERS = "Use a --chat-template with {% generation %} markers"


class Example(NamedTuple):
    """A text to train on."""

    text: str
    spans: Sequence[Span] = ()  # those that are trained
    left_out: int = 0  # how many messages, tool calls and lists of tools the template has not written


class ChatRenderer:
    """Renders conversations with one source's templates, and finds what is trained in them."""

    def __init__(self, source: ChatSource) -> None:
        self._source = source
        self._template = ChatTemplate(source, source.text)
        self._frame_of = lru_cache(MOST_FRAMES)(frame_of)

    def text_of(self, chat: Chat, *, as_prompt: bool = False) -> str:
        """The conversation's text, as `apply_chat_template` gives it."""
        return self._template_for(chat).render(chat, as_prompt=as_prompt)

    def example_of(self, chat: Chat, train_on: str, first: int = 0) -> Example:
        """The text with its trained spans. Messages before the number `first` are a prompt."""
        template, messages = self._template_for(chat), chat.messages
        if train_on == "all":
            text = template.render(chat)
            return Example(text, [(0, len(text))])
        answers = [number for number, message in enumerate(messages) if message["role"] == ASSISTANT]
        candidates = answers[-1:] if train_on == "last" else answers
        chosen = [number for number in candidates if number >= first and messages[number].get("weight") != 0]
        if not chosen:
            return Example(template.render(chat))
        needs_messages = not template.has_markers or chosen != answers
        text, marks, left_out = marked(template, chat, marks_messages=needs_messages)
        if template.has_markers:
            spans = _blocks(marks, answers, {*answers} - {*chosen})
        else:
            spans = _turns(text, marks, messages, chosen, self._frame_of(template, chat.options))
        return Example(text, list(spans), left_out + bool(chat.tools and not template.writes_tools))

    def _template_for(self, chat: Chat) -> ChatTemplate:
        return self._template_for_tools if chat.tools else self._template

    @cached_property
    def _template_for_tools(self) -> ChatTemplate:
        source = self._source
        return self._template if source.text_for_tools == source.text else ChatTemplate(source, source.text_for_tools)


def _blocks(marks: Sequence[Mark], answers: Collection[int], untrained: Collection[int]) -> Iterator[Span]:
    """The template's own blocks, less those of the untrained answers."""
    start, latest = 0, None
    for index, mark in enumerate(marks):
        if mark.message != BLOCK:
            latest = mark.message
        elif not mark.is_end:
            start = mark.place
        else:
            # A block with none of its answer's text in it, nor before it, belongs to the message after it.
            following = (later.message for later in marks[index:] if later.message != BLOCK)
            owner = latest if latest in answers or not untrained else next(following, None)
            if owner not in untrained:
                yield start, mark.place


def _turns(
    text: str, marks: Sequence[Mark], messages: Sequence[Message], chosen: Collection[int], frame: TurnFrame
) -> Iterator[Span]:
    """Each chosen message reaches from a header to an ending, which are sought only in the template's own text."""
    runs = [list(run) for _, run in groupby(marks, attrgetter("message"))]
    passed = 0  # the end of the message before
    for index, run in enumerate(runs):
        first, last = run[0], run[-1]
        if messages[first.message]["role"] != ASSISTANT:
            passed = last.place
            continue
        before = runs[index - 1][-1] if index else None
        after = runs[index + 1][0] if index + 1 < len(runs) else None
        goes_on = after is not None and messages[after.message]["role"] == ASSISTANT
        # The messages in between have left no mark, but each may have a header.
        follows_unmarked = first.message - (before.message if before else -1) > 1
        start = frame.header_end(text, passed, first.place, takes_last=follows_unmarked)
        end = frame.turn_end(text, last.place, after.place if after else len(text))
        passed = end or (last.place if after else len(text))
        if first.message not in chosen:
            continue
        unsure = partial(_unsure, first.message)
        if (before and not before.is_end) or (after and after.is_end and not goes_on):
            raise unsure("cuts the text beside it")
        if start is None and (first.is_end or first.field is Field.NAME):
            raise unsure("writes no header before it")
        if end is None and after and frame.ending and not goes_on:
            raise unsure("does not close it as it closes other turns")
        yield first.place if start is None else start, passed


def _unsure(message: int, cause: str) -> BadChat:
    return BadChat(f"the mask of message {message + 1} is not sure, since the chat template {cause}. {MARKERS}")
