"""Render a conversation and find its trained spans: each chosen turn, from after its header through its end."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import accumulate, groupby
from operator import attrgetter
from typing import NamedTuple

from tokenmill.tasks.chat.control_tokens import ControlTokenEscaper
from tokenmill.tasks.chat.conversation import ASSISTANT, BadChat, Chat, Message, RenderedExample, Span
from tokenmill.tasks.chat.frame import TurnDelimiters, find_turn_delimiters
from tokenmill.tasks.chat.marks import (
    GENERATION_BLOCK,
    MessageField,
    TextBoundaryMark,
    count_omissions,
    render_with_marks,
)
from tokenmill.tasks.chat.messages import MessageReader, prepend_context, read_chat_context
from tokenmill.tasks.chat.template import ChatTemplate, ChatTemplateSource

MOST_SKELETON_MESSAGES = 64  # longer conversations seldom share their roles
PLACEHOLDER = "Q7351x{}z"

MOST_FRAMES = 64  # one for each value of `chat_template_kwargs`
MOST_SKELETONS = 128  # one for each sequence of roles
MARKERS_REMEDY = "Use a --chat-template with {% generation %} markers"


class TemplateSkeleton(NamedTuple):
    """A template's own text around the messages of a plain conversation, with the trained spans in it.

    It spares the second rendering, which would take most of the time. Most templates write the same text around the
    messages of all conversations with the same roles, so that is learnt once from placeholders. It serves a
    conversation only if filling it in gives the real rendering.
    """

    gaps: list[str]  # before each message, and after the last
    span_edges: list[tuple[int, int]]  # the start and the end of each span, as a gap's number and a place in that gap

    def find_spans(self, text: str, contents: Sequence[str]) -> list[Span] | None:
        """The spans of a rendering, or None unless it is this skeleton around these texts, trimmed or as they are."""
        for written in (contents, [content.strip() for content in contents]):
            pieces = [""] * (2 * len(written) + 1)
            pieces[::2], pieces[1::2] = self.gaps, written
            if "".join(pieces) == text:
                starts = [0, *accumulate(map(len, pieces))]
                places = [starts[2 * gap] + place for gap, place in self.span_edges]
                return list(zip(places[::2], places[1::2], strict=True))
        return None


def is_plain_text_chat(chat: Chat) -> bool:
    """Whether a conversation is only roles and texts, none of which is blank."""
    if chat.tools or len(chat.messages) > MOST_SKELETON_MESSAGES:
        return False
    for _, content, is_trained, parts, reasoning, calls, fields in chat.messages:
        if type(content) is not str or not content or content.isspace():
            return False
        if is_trained is not None or parts or reasoning or calls or fields:
            return False
    return True


def make_placeholder_messages(roles: Sequence[str]) -> list[Message]:
    """The messages from whose rendering a skeleton is cut."""
    return [Message(role, PLACEHOLDER.format(number)) for number, role in enumerate(roles)]


def extract_skeleton(example: RenderedExample, placeholders: Sequence[Message]) -> TemplateSkeleton | None:
    """The skeleton of the placeholders' rendering, or None unless that has each of them once, in their order."""
    gaps, starts, rest = [], [0], example.text
    for message in placeholders:
        gap, found, rest = rest.partition(message.content)
        if not found or example.text.count(found) > 1:
            return None
        gaps.append(gap)
        starts.append(starts[-1] + len(gap) + len(found))
    numbered = ((bisect_right(starts, place) - 1, place) for span in example.spans for place in span)
    return TemplateSkeleton([*gaps, rest], [(gap, place - starts[gap]) for gap, place in numbered])


class ChatRenderer:
    """Renders conversations with one source's templates, and finds what is trained in them."""

    def __init__(self, source: ChatTemplateSource) -> None:
        self._source = source
        self._template = ChatTemplate(source, source.text)
        self._control_tokens = ControlTokenEscaper(source)
        self._find_delimiters = lru_cache(MOST_FRAMES)(find_turn_delimiters)
        self._find_skeleton = lru_cache(MOST_SKELETONS)(self._learn_skeleton)

    def render_cells(
        self, conversation: str, tools: str, variables: str, what: str, ignored: frozenset[str], train_on: str
    ) -> list[RenderedExample]:
        """Read a record, and render it as an example. `what` names its conversation in errors."""
        reader = MessageReader(ignored)
        if not (messages := reader.read(conversation, what)):
            return [RenderedExample("")]
        return self.render_example(prepend_context(read_chat_context(tools, variables, reader), messages), train_on)

    def render_example(self, chat: Chat, train_on: str) -> list[RenderedExample]:
        """A conversation's text with its trained spans."""
        [chat], fence = self._control_tokens.escape([chat])
        if is_plain_text_chat(chat):
            roles = tuple(message.role for message in chat.messages)
            if skeleton := self._find_skeleton(roles, chat.options, chat.prompt, train_on):
                text = self._template.render(chat)
                spans = skeleton.find_spans(text, [message.content for message in chat.messages])
                if spans is not None:
                    return [self._control_tokens.unescape(RenderedExample(text, spans), fence)]
        return [self._control_tokens.unescape(self._render_and_mask(chat, train_on), fence)]

    def _learn_skeleton(
        self, roles: tuple[str, ...], options: str, prompt: Span, train_on: str
    ) -> TemplateSkeleton | None:
        # What generation tags enclose may depend on the text, and the rendering would not show it.
        if self._template.has_generation_tags:
            return None
        chat = Chat(make_placeholder_messages(roles), None, options, prompt)
        with suppress(BadChat):
            return extract_skeleton(self._render_and_mask(chat, train_on), chat.messages)
        return None

    def _render_and_mask(self, chat: Chat, train_on: str) -> RenderedExample:
        template, messages = self._choose_template(chat), chat.messages
        trained = _choose_trained_messages(chat, train_on)
        rendering = render_with_marks(template, chat)
        left_out = count_omissions(template, chat, rendering.omissions, trained)
        is_flagged = any(message.is_trained is not None or message.has_untrained_parts for message in messages)
        if train_on == "all":
            spans = [(0, len(rendering.text))]
            if is_flagged:
                text, marks, _ = rendering.require_marks()
                flagged = [number for number in range(len(messages)) if number not in trained]
                spans = _subtract_spans(
                    spans, [*self._find_message_spans(chat, text, marks, flagged), *_find_untrained_spans(text, marks)]
                )
        elif not trained:
            spans = []
        else:
            if (
                template.has_generation_tags
                and rendering.marks is None
                and not is_flagged
                and trained == _find_assistant_messages(messages)
            ):
                rendering = render_with_marks(template, chat, marks_messages=False)  # its own markers are enough
            text, marks, _ = rendering.require_marks()
            spans = self._find_message_spans(chat, text, marks, trained)
            spans = _subtract_spans(spans, list(_find_untrained_spans(text, marks))) if is_flagged else spans
        return RenderedExample(rendering.text, spans, *left_out)

    def render_preference(self, chosen: Chat, rejected: Chat) -> list[RenderedExample]:
        """Render the prompt that two conversations share, with the answer's header, and then both as a whole."""
        chats, fence = self._control_tokens.escape([chosen, rejected])
        template, first = self._choose_template(chosen), chosen.prompt[1]
        prompt = template.render(chats[0]._replace(messages=chats[0].messages[:first]), as_prompt=True)
        wholes = []
        for chat in chats:
            text, marks, omissions = render_with_marks(template, chat)
            trained = [number for number in _find_assistant_messages(chat.messages) if number >= first]
            wholes.append(RenderedExample(text, (), *count_omissions(template, chat, omissions, trained)))
            # Some templates write a prompt otherwise once it is answered. None of it may count as the answer then.
            asked = max((mark.place for mark in marks or () if GENERATION_BLOCK < mark.message < first), default=0)
            if marks and prompt[:asked] != text[:asked]:
                prompt = text[:asked]
                with suppress(BadChat):
                    prompt = text[: min(self._find_message_spans(chat, text, marks, trained), default=(asked, 0))[0]]
        return [self._control_tokens.unescape(example, fence) for example in (RenderedExample(prompt), *wholes)]

    def _find_message_spans(
        self, chat: Chat, text: str, marks: Sequence[TextBoundaryMark], chosen: Collection[int]
    ) -> list[Span]:
        """The spans of these messages."""
        template, messages = self._choose_template(chat), chat.messages
        spans = []
        if template.has_generation_tags:
            answers = _find_assistant_messages(messages)
            spans = list(_find_generation_spans(marks, answers, {*answers} - {*chosen}))
            if not (chosen := {*chosen} - {*answers}):
                return spans
        marks = [mark for mark in marks if mark.message != GENERATION_BLOCK] if template.has_generation_tags else marks
        return [*spans, *_find_turn_spans(text, marks, messages, chosen, self._find_delimiters(template, chat.options))]

    def _choose_template(self, chat: Chat) -> ChatTemplate:
        return self._template_for_tools if chat.tools else self._template

    @cached_property
    def _template_for_tools(self) -> ChatTemplate:
        source = self._source
        return self._template if source.text_for_tools == source.text else ChatTemplate(source, source.text_for_tools)


def _find_assistant_messages(messages: Sequence[Message]) -> list[int]:
    return [number for number, message in enumerate(messages) if message.role == ASSISTANT]


def _choose_trained_messages(chat: Chat, train_on: str) -> list[int]:
    """The numbers of the messages to train. An answer whose flag says no is never among them."""
    messages, (start, end) = chat.messages, chat.prompt
    if train_on == "all":
        return [number for number, message in enumerate(messages) if message.is_trained is not False]
    numbers = _find_assistant_messages(messages)[-1:] if train_on == "last" else range(len(messages))
    return [
        number
        for number in numbers
        if not start <= number < end
        and (messages[number].role == ASSISTANT if messages[number].is_trained is None else messages[number].is_trained)
    ]


def _find_generation_spans(
    marks: Sequence[TextBoundaryMark], answers: Collection[int], untrained: Collection[int]
) -> Iterator[Span]:
    """The template's own blocks, less those of the untrained answers."""
    start, latest = 0, None
    for index, mark in enumerate(marks):
        if mark.message != GENERATION_BLOCK:
            latest = mark.message
        elif not mark.is_end:
            start = mark.place
        else:
            # A block with none of its answer's text in it, nor before it, belongs to the message after it.
            following = (later.message for later in marks[index:] if later.message != GENERATION_BLOCK)
            owner = latest if latest in answers or not untrained else next(following, None)
            if owner not in untrained:
                yield start, mark.place


def _find_turn_spans(
    text: str,
    marks: Sequence[TextBoundaryMark],
    messages: Sequence[Message],
    chosen: Collection[int],
    frame: TurnDelimiters,
) -> Iterator[Span]:
    """Find each chosen message's span from a header to an ending, which are sought only in the template's own text."""
    runs = [list(run) for _, run in groupby(marks, attrgetter("message"))]
    passed = 0  # the end of the message before
    for index, run in enumerate(runs):
        first, last = run[0], run[-1]
        after = runs[index + 1][0] if index + 1 < len(runs) else None
        if messages[first.message].role != ASSISTANT:
            passed = last.place
            if first.message in chosen:
                yield first.place, frame.find_turn_end(text, passed, after.place if after else len(text)) or passed
            continue
        before = runs[index - 1][-1] if index else None
        goes_on = after is not None and messages[after.message].role == ASSISTANT
        # The messages in between have left no mark, but each may have a header.
        follows_unmarked = first.message - (before.message if before else -1) > 1
        start = frame.find_header_end(text, passed, first.place, takes_last=follows_unmarked)
        end = frame.find_turn_end(text, last.place, after.place if after else len(text))
        is_last = not after and first.message == len(messages) - 1
        passed = end or (len(text) if is_last and frame.has_end_token else last.place)
        if first.message not in chosen:
            continue
        unsure = partial(_uncertain_mask_error, first.message)
        if (before and not before.is_end) or (after and after.is_end and not goes_on):
            raise unsure("cuts the text beside it")
        if start is None and (first.is_end or first.field is MessageField.NAME):
            raise unsure("writes no header before it")
        if end is None and after and frame.has_end_token and not goes_on:
            raise unsure("does not close it as it closes other turns")
        yield first.place if start is None else start, passed


def _find_untrained_spans(text: str, marks: Sequence[TextBoundaryMark]) -> Iterator[Span]:
    """The untrained parts of messages, each with the spaces before it, which its first token may hold."""
    opening = None
    for mark in (mark for mark in marks if mark.field is MessageField.UNTRAINED):
        if mark.is_end != bool(opening):
            raise _uncertain_mask_error(mark.message, "cuts a part that is not to be trained")
        if opening:
            start = opening.place
            while start and text[start - 1] == " ":
                start -= 1
            yield start, mark.place
        opening = None if opening else mark
    if opening:
        raise _uncertain_mask_error(opening.message, "cuts a part that is not to be trained")


def _subtract_spans(spans: Sequence[Span], holes: Sequence[Span]) -> list[Span]:
    """What lies in a span and in no hole."""
    edges = [(place, step, 0) for span in spans for place, step in zip(span, (1, -1), strict=True)]
    edges += [(place, 0, step) for hole in holes for place, step in zip(hole, (1, -1), strict=True)]
    left, start, in_spans, in_holes = [], 0, 0, 0
    for place, span_step, hole_step in sorted(edges):
        if in_spans > 0 and in_holes <= 0 and start < place:
            left.append((start, place))
        start, in_spans, in_holes = place, in_spans + span_step, in_holes + hole_step
    return left


def _uncertain_mask_error(message: int, cause: str) -> BadChat:
    return BadChat(f"the mask of message {message + 1} is not sure, since the chat template {cause}", MARKERS_REMEDY)
