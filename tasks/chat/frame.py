"""How a template opens and closes an assistant's turn, learnt by rendering a few small conversations.

Texts are compared in whole tags and words. By characters, `<think>` and `<tool_call>` would share a `<t`.
"""

import re
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from tokenmill.tasks.chat.marks import marked
from tokenmill.tasks.chat.messages import ASSISTANT, TOOL, USER, BadChat, Chat, Message
from tokenmill.tasks.chat.template import ChatTemplate, probing_call

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
UNIT = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
SPACED_TAG = re.compile(rf"(?:{TAG})\s*")

QUESTION: Message = {"role": USER, "content": "Q"}
ANSWER: Message = {"role": ASSISTANT, "content": "A"}
RESULT: Message = {"role": TOOL, "name": "f", "tool_call_id": "call00000", "content": "R"}


class TurnFrame(NamedTuple):
    """What a template writes before and after the assistant's part."""

    headers: tuple[str, ...]  # the likeliest first
    ending: re.Pattern[str] | None  # any of the texts that close a turn

    def header_end(self, text: str, start: int, end: int, *, takes_last: bool) -> int | None:
        """Where the first or the last header in this range of a text ends, or None if there is none.

        As much of a header counts as is there, and a longer one counts before a shorter.
        """
        for header in self.headers:
            if (place := (text.rfind if takes_last else text.find)(header, start, end)) >= 0:
                return place + len(header)
            opener = re.compile(re.escape(UNIT.findall(header)[0]))
            places = sorted((found.start() for found in opener.finditer(text, start, end)), reverse=takes_last)
            lengths = {place: len(_shared_start(header, text[place:end])) for place in places}
            if any(lengths.values()):
                place = max(lengths, key=lengths.__getitem__)
                return place + lengths[place]
        return None

    def turn_end(self, text: str, start: int, end: int) -> int | None:
        """Where the first ending in this range of a text ends, or None if there is none."""
        found = self.ending and self.ending.search(text, start, end)
        return found.end() if found else None


def frame_of(template: ChatTemplate, options: str) -> TurnFrame:
    """Probe a template with these `chat_template_kwargs`. Raises BadChat if it cannot render a plain conversation.

    The comments show what ChatML gives, less its line feeds. Its header is `<|im_start|>assistant`, and its ending is
    `<|im_end|>`.
    """

    def after(chat: Chat, message: int, *, as_prompt: bool = False) -> str:
        """The template's own text between a message and the next."""
        text, marks, _ = marked(template, chat._replace(options=options), as_prompt=as_prompt)
        start = max((mark.place for mark in marks if mark.message == message), default=None)
        if start is None:
            raise BadChat("the chat template leaves out the text of a plain message. Name another with --chat-template")
        return text[start : min((mark.place for mark in marks if mark.message > message), default=None)]

    after_question = after(Chat([QUESTION]), 0)  # <|im_end|>
    before_answer = after(Chat([QUESTION]), 0, as_prompt=True)  # <|im_end|><|im_start|>assistant
    after_last_answer = after(Chat([QUESTION, ANSWER]), 1)  # <|im_end|>
    after_answer = after(Chat([QUESTION, ANSWER, QUESTION, ANSWER]), 1)  # <|im_end|><|im_start|>user

    header = before_answer.removeprefix(_shared_start(before_answer, after_question))
    final_header = ""
    if before_answer == after_question:  # the template writes a generation prompt always, or never
        header = final_header = _final_header(after_last_answer, after_answer, after_question)
        before_answer = after(Chat([QUESTION, ANSWER]), 0)
    headers = [header, _from_last_tag(before_answer)]
    after_last_answer = after_last_answer.removesuffix(final_header)
    closes_turns = bool(SPACED_TAG.search(after_last_answer))
    endings = _endings(after_last_answer, after_answer, closes_turns=closes_turns)

    with suppress(BadChat):  # many templates know no tools
        call = probing_call({})
        result = call._replace(messages=[*call.messages, RESULT])
        endings += _endings(after(call, 1).removesuffix(final_header), after(result, 1), closes_turns=closes_turns)
        after_result = after(result, 2, as_prompt=True)
        headers += [_from_last_tag(after_result), *SPACED_TAG.findall(after_result)[:1]]

    # A last space belongs to the word after it, with which it makes one token.
    spellings = sorted({ending.rstrip(" ") for ending in endings} - {""}, key=lambda ending: (-len(ending), ending))
    ending = re.compile("|".join(map(re.escape, spellings))) if spellings else None
    return TurnFrame(tuple(header.lstrip().rstrip(" ") for header in headers if header.strip()), ending)


def _final_header(last: str, followed: str, after_question: str) -> str:
    """The header with which some templates end every conversation. It starts with the tag that any turn starts with."""
    shared = _shared_start(last, followed)
    header = _from_last_tag(shared) + last[len(shared) :]
    return header if shared != last and after_question.endswith(header) else ""


def _endings(last: str, followed: str, *, closes_turns: bool) -> list[str]:
    """What closes a turn, from the text after it when it is the last, and when another follows."""
    shared = _shared_start(last, followed)
    if closes_turns and SPACED_TAG.search(shared):
        return SPACED_TAG.findall(shared)[-1:]
    # gpt-oss closes its last turn with a tag of its own. GLM closes none, and stops at the tag of the next.
    tags = [SPACED_TAG.findall(text[len(shared) :])[:1] for text in (last, followed)]
    return [*tags[0], *tags[1]] or [shared]


def _shared_start(first: str, second: str) -> str:
    pairs = zip(UNIT.finditer(first), UNIT.finditer(second), strict=False)
    return "".join(one[0] for one, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))


def _from_last_tag(text: str) -> str:
    """Where there is no header, the assistant's part starts after what closes the turn before it."""
    return text[max((tag.start() for tag in SPACED_TAG.finditer(text)), default=0) :]
