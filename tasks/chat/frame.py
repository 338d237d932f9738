"""How a template opens and closes an assistant's turn, learnt by rendering a few small conversations.

Texts are compared in whole tags and words. By characters, `<think>` and `<tool_call>` would share a `<t`.
"""

import re
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from tokenmill.tasks.chat.conversation import ASSISTANT, TOOL, USER, BadChat, Chat, Message
from tokenmill.tasks.chat.marks import TAG, render_with_marks
from tokenmill.tasks.chat.template import ChatTemplate, make_tool_call_probe

TAG_OR_WORD = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
SPACED_TAG = re.compile(rf"(?:{TAG})\s*")

QUESTION, ANSWER = Message(USER, "Q"), Message(ASSISTANT, "A")
TOOL_RESULT = Message(TOOL, "R", fields={"name": "f", "tool_call_id": "call00000"})


class TurnDelimiters(NamedTuple):
    """What a template writes before and after the assistant's part."""

    headers: tuple[str, ...]  # the likeliest first
    ending: re.Pattern[str] | None  # any of the texts that close a turn
    has_end_token: bool  # or else an answer may run straight into the next header

    def find_header_end(self, text: str, start: int, end: int, *, takes_last: bool) -> int | None:
        """Where the first or the last header in this range of a text ends, or None if there is none.

        As much of a header counts as is there, and a longer one counts before a shorter.
        """
        for header in self.headers:
            if (place := (text.rfind if takes_last else text.find)(header, start, end)) >= 0:
                return place + len(header)
            opener = re.compile(re.escape(TAG_OR_WORD.findall(header)[0]))
            places = sorted((found.start() for found in opener.finditer(text, start, end)), reverse=takes_last)
            lengths = {place: len(_common_prefix(header, text[place:end])) for place in places}
            if any(lengths.values()):
                place = max(lengths, key=lengths.__getitem__)
                return place + lengths[place]
        return None

    def find_turn_end(self, text: str, start: int, end: int) -> int | None:
        """Where the first ending in this range of a text ends, or None if there is none."""
        found = self.ending and self.ending.search(text, start, end)
        return found.end() if found else None


def find_turn_delimiters(template: ChatTemplate, options: str) -> TurnDelimiters:
    """Probe a template with these `chat_template_kwargs`. Raises BadChat if it cannot render a plain conversation.

    The comments show what ChatML gives, less its line feeds. Its header is `<|im_start|>assistant`, and its ending is
    `<|im_end|>`.
    """

    def after(chat: Chat, message: int, *, as_prompt: bool = False) -> str:
        """The template's own text between a message and the next. Message -1 stands for the start."""
        text, marks, _ = render_with_marks(
            template, chat._replace(options=options), as_prompt=as_prompt
        ).require_marks()
        start = max((mark.place for mark in marks if mark.message == message), default=0 if message < 0 else None)
        if start is None:
            raise BadChat(
                "the chat template leaves out the text of a plain message", "Name another with --chat-template"
            )
        return text[start : min((mark.place for mark in marks if mark.message > message), default=None)]

    after_question = after(Chat([QUESTION]), 0)  # <|im_end|>
    before_answer = after(Chat([QUESTION]), 0, as_prompt=True)  # <|im_end|><|im_start|>assistant
    after_last_answer = after(Chat([QUESTION, ANSWER]), 1)  # <|im_end|>
    after_answer = after(Chat([QUESTION, ANSWER, QUESTION, ANSWER]), 1)  # <|im_end|><|im_start|>user

    between = after(Chat([QUESTION, ANSWER]), 0)  # <|im_end|><|im_start|>assistant
    before_question = after(Chat([QUESTION]), -1)  # <|im_start|>user
    bare_endings = _find_plain_endings(before_question, between, after_answer, after_last_answer, template.eos_token)

    header = before_answer.removeprefix(_common_prefix(before_answer, after_question))
    final_header = ""
    if before_answer == after_question:  # the template writes a generation prompt always, or never
        header = final_header = _find_trailing_header(after_last_answer, after_answer, after_question)
        header, before_answer = "" if before_question.endswith(header) else header, between
    headers = [header, _suffix_from_last_tag(before_answer)]
    after_last_answer = after_last_answer.removesuffix(final_header)
    closes_turns = bool(SPACED_TAG.search(after_last_answer))
    endings = bare_endings or _find_turn_endings(after_last_answer, after_answer, closes_turns=closes_turns)

    with suppress(BadChat):  # many templates know no tools
        call = make_tool_call_probe({})
        result = call._replace(messages=[*call.messages, TOOL_RESULT])
        after_last_call, after_call = after(call, 1).removesuffix(final_header), after(result, 1)
        if not bare_endings:
            endings += _find_turn_endings(after_last_call, after_call, closes_turns=closes_turns)
        elif own := SPACED_TAG.findall(_common_prefix(after_last_call.removesuffix(after_last_answer), after_call)):
            endings.append(own[-1])
        after_result = after(result, 2, as_prompt=True)
        headers += [_suffix_from_last_tag(after_result), *SPACED_TAG.findall(after_result)[:1]]

    # A last space belongs to the word after it, with which it makes one token.
    spellings = sorted({ending.rstrip(" ") for ending in endings} - {""}, key=lambda ending: (-len(ending), ending))
    ending = re.compile("|".join(map(re.escape, spellings))) if spellings else None
    spelt = tuple(header.lstrip().rstrip(" ") for header in headers if header.strip())
    return TurnDelimiters(spelt, ending, has_end_token=not bare_endings)


def _find_plain_endings(
    before_question: str, between: str, followed: str, last: str, eos_token: str | None
) -> list[str]:
    """What closes an answer if the template has no token for that: some whitespace, and any EOS after the last one.

    The list is empty if it has such a token. The next turn's tag counts as one if it is the model's only way to stop,
    as in GLM, where nothing at all stands before it.
    """
    next_header = _common_suffix(before_question, followed).lstrip()
    own = followed.removesuffix(next_header)
    for header in (next_header, _common_suffix(between, last).lstrip()):  # some templates end every text with a header
        last = last.removesuffix(header)
    if SPACED_TAG.search(own):
        return []
    if tag := SPACED_TAG.match(next_header):
        also_closes_question = between.lstrip().startswith(tag[0]) and SPACED_TAG.match(next_header, tag.end())
        if also_closes_question or tag[0].strip() in (eos_token, *re.findall(TAG, last)) or not (own or last):
            return []
    final = SPACED_TAG.search(last)
    return [_common_prefix(own, last), last[: final.end()] if final else ""]


def _find_trailing_header(last: str, followed: str, after_question: str) -> str:
    """The header with which some templates end every conversation. It starts with the tag that any turn starts with."""
    shared = _common_prefix(last, followed)
    header = _suffix_from_last_tag(shared) + last[len(shared) :]
    return header if shared != last and after_question.endswith(header) else ""


def _find_turn_endings(last: str, followed: str, *, closes_turns: bool) -> list[str]:
    """What closes a turn, from the text after it when it is the last, and when another follows."""
    shared = _common_prefix(last, followed)
    if closes_turns and SPACED_TAG.search(shared):
        return SPACED_TAG.findall(shared)[-1:]
    # gpt-oss closes its last turn with a tag of its own. GLM closes none, and stops at the tag of the next.
    tags = [SPACED_TAG.findall(text[len(shared) :])[:1] for text in (last, followed)]
    return [*tags[0], *tags[1]] or [shared]


def _common_prefix(first: str, second: str) -> str:
    pairs = zip(TAG_OR_WORD.finditer(first), TAG_OR_WORD.finditer(second), strict=False)
    return "".join(one[0] for one, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))


def _common_suffix(first: str, second: str) -> str:
    pairs = zip(reversed(TAG_OR_WORD.findall(first)), reversed(TAG_OR_WORD.findall(second)), strict=False)
    return "".join(reversed([one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]))


def _suffix_from_last_tag(text: str) -> str:
    """Return a text from its last tag on. With no header, an answer starts after the tag that ends the turn before."""
    return text[max((tag.start() for tag in SPACED_TAG.finditer(text)), default=0) :]
