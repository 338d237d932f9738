"""Render chat templates in a subprocess, whose memory and processor time the kernel limits.

A template is code from others. Jinja's sandbox keeps it away from files, but not from `text * 300_000_000` or an
endless loop. The subprocess imports only this package and Jinja, so it is small.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenmill.tasks.chat.conversation import BadChat, Chat, RenderedExample
from tokenmill.tasks.chat.template import ChatTemplateSource
from tokenmill.tasks.chat.trained_spans import ChatRenderer
from tokenmill.tasks.common.errors import InputError, TokenmillError
from tokenmill.tasks.common.units import MB, format_bytes

RENDERING_COST = 30  # for each byte of a record: it is parsed, rendered, marked and split, at up to 4 bytes a character
BASE_BYTES = 48 * MB  # with Python's own 13
BASE_SECONDS, BYTES_PER_SECOND = 3, 50_000  # a usual template renders a hundred times as fast
SPARE_CHARS = 64_000  # that a template may write beyond what the conversation and its own text explain
LEAST_MESSAGE_BYTES = 20  # of a request. A template may write all its own text for each message.
REPLY_BUFFER_BYTES = 64_000

RenderOutcome = list[RenderedExample] | BadChat  # of one record

_thread = threading.local()


@dataclass(frozen=True)
class SubprocessChatRenderer:
    """A `ChatRenderer` that runs in this thread's subprocess. It raises InputError if the template passes a limit."""

    source: ChatTemplateSource

    def render_examples(self, chats: Sequence[Chat], train_on: str) -> Iterator[RenderOutcome]:
        """Each conversation's text with its trained spans."""
        return self._render("render_example", [(chat,) for chat in chats], train_on=train_on)

    def render_cells(
        self, records: Sequence[tuple[str, ...]], what: str, ignored: frozenset[str], train_on: str
    ) -> Iterator[RenderOutcome]:
        """Read and render records that are still text, which is quicker to send than their messages."""
        return self._render("render_cells", records, what=what, ignored=ignored, train_on=train_on)

    def render_preferences(self, pairs: Sequence[tuple[Chat, Chat]]) -> Iterator[RenderOutcome]:
        """For each pair of conversations, the text of their prompt and of both as a whole."""
        return self._render("render_preference", pairs)

    def _render(self, method: str, records: Sequence[tuple[Any, ...]], **options: Any) -> Iterator[RenderOutcome]:
        process: _RenderProcess | None = getattr(_thread, "process", None)
        if not process or process.owner_pid != os.getpid() or process.unread_replies:
            stop_render_process()
            process = _thread.process = _RenderProcess()
        requests = list(map(pickle.dumps, records))
        process.send(self.source, method, options, requests)
        for record, request in zip(records, requests, strict=True):
            if isinstance(reply := process.receive(len(request)), _TemplateLimitError):
                stop_render_process()
                near = " or soon after" * (len(records) > 1)  # a process that is killed takes its last replies with it
                start = record[0].messages[0].content if isinstance(record[0], Chat) else record[0]
                raise InputError(
                    f"The chat template {self.source.name!r} {reply} on{near} the conversation that starts with "
                    f"{start!r:.80}.",
                    "Fix the template, or name another with --chat-template.",
                )
            if isinstance(reply, InputError):
                raise reply
            yield reply


def stop_render_process() -> None:
    """End this thread's subprocess, if it has one. The next conversation starts another."""
    if process := vars(_thread).pop("process", None):
        process.close()


class _TemplateLimitError(Exception):
    """A template has passed a limit of memory, time or length. The message says which."""


class _RenderProcess:
    """The subprocess, which ends with the thread that holds it."""

    def __init__(self) -> None:
        self.owner_pid = os.getpid()
        self.unread_replies = 0  # replies, which a caller that gave up has left behind
        self._source: ChatTemplateSource | None = None
        here = os.path.dirname(sys.modules["tokenmill"].__path__[0])
        serve = f"from {__name__} import {serve_render_requests.__name__} as serve; serve()"
        start = f"import sys; sys.path += {[here, *map(str, sys.path)]!r}; {serve}"
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._child.stdin
        assert self._child.stdout
        self._requests, self._replies = self._child.stdin, self._child.stdout
        self.close = weakref.finalize(self, _kill_own_child, self._child, self.owner_pid)

    def send(self, source: ChatTemplateSource, method: str, options: dict[str, Any], chats: list[bytes]) -> None:
        self.unread_replies = len(chats)
        with suppress(BrokenPipeError):  # the missing reply will say why
            pickle.dump((None if source == self._source else source, method, options, chats), self._requests)
            self._requests.flush()
        self._source = source

    def receive(self, size: int) -> Any:
        try:
            reply = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            if (code := self._child.wait()) == -signal.SIGPROF:
                return _TemplateLimitError(f"does not finish in {_time_limit_seconds(size):.0f} s")
            raise TokenmillError(
                f"The process that renders the chat template ended with code {code}.", "Rerun the command to resume."
            ) from None
        self.unread_replies -= 1
        return reply


def _kill_own_child(child: "subprocess.Popen[bytes]", owner: int) -> None:
    if owner == os.getpid():  # a fork has only a copy of the handle
        with suppress(BrokenPipeError), child:
            child.kill()


def _time_limit_seconds(size: int) -> float:
    return BASE_SECONDS + size / BYTES_PER_SECOND


def serve_render_requests() -> None:
    """The subprocess: answer requests until standard input closes."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # to end quietly if its parent has gone
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent decides what Ctrl-C means
    _, hard_limit = usual_limits = resource.getrlimit(resource.RLIMIT_DATA)
    renderer: ChatRenderer | None = None
    asked, replies = os.fdopen(0, "rb"), os.fdopen(1, "wb", REPLY_BUFFER_BYTES)
    while asked.peek(1):
        new_source, method, options, requests = pickle.load(asked)
        if new_source:
            source, renderer = new_source, None
        limit = BASE_BYTES + RENDERING_COST * sum(map(len, requests))
        with suppress(ValueError):  # the user's own limit is lower
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
        for request in requests:
            # The timer ends the process, even inside C.
            signal.setitimer(signal.ITIMER_PROF, _time_limit_seconds(len(request)))
            try:
                renderer = renderer or ChatRenderer(source)
                examples = getattr(renderer, method)(*pickle.loads(request), **options)
                _check_rendered_length(max(len(example.text) for example in examples), source, len(request))
                replies.write(pickle.dumps(examples))
            except BadChat as error:
                replies.write(pickle.dumps(error))
            except (MemoryError, InputError, _TemplateLimitError) as error:
                too_large = _TemplateLimitError(f"needs over {format_bytes(limit)} of memory")
                replies.write(pickle.dumps(too_large if isinstance(error, MemoryError) else error))
                break  # the caller gives up the rest
        replies.flush()
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, usual_limits)


def _check_rendered_length(chars: int, source: ChatTemplateSource, size: int) -> None:
    own_chars = max(len(source.text), len(source.text_for_tools)) * (size // LEAST_MESSAGE_BYTES + 1)
    if chars > RENDERING_COST * size + own_chars + SPARE_CHARS:
        raise _TemplateLimitError(f"writes {chars:,} characters")
