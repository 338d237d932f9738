"""A template that explodes or never ends is stopped, wherever it is rendered."""

import subprocess
from contextlib import suppress
from datetime import date

import psutil
import pytest
from processes import held_by
from support import command, word_tokenizer, write_jsonl

import tokenmill
from tokenmill import InputError
from tokenmill.tasks.chat.conversation import Chat, Message
from tokenmill.tasks.chat.render_process import SubprocessChatRenderer, stop_render_process
from tokenmill.tasks.chat.template import ChatTemplateSource

pytestmark = pytest.mark.slow

PLAIN = "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}"
MESSAGES = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]
MULTIPLIES = "{{ messages[0].content * 300000000 }}"
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
MEMORY, TIME = "needs over 4\\d MB of memory", "does not finish in 3 s"


def on_real_records(code):
    """A template that passes its trials, and then runs this code."""
    return "{% if 'w1' in messages[0].content %}" + code + "{% endif %}" + PLAIN


def chat_of(messages):
    return Chat([Message(**message) for message in messages])


def text_of(template, messages):
    [[example]] = renderer(template).render_examples([chat_of(messages)], "all")
    return example.text


def renderer(text):
    return SubprocessChatRenderer(ChatTemplateSource("t.jinja", text, text, (), date(2026, 1, 1)))


@pytest.fixture(autouse=True)
def no_subprocess_is_left():
    yield
    stop_render_process()


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (MULTIPLIES, MEMORY),
        ("{{ 'x' | center(2000000000) }}", MEMORY),
        ("{{ '%2000000000s' % 'x' }}", MEMORY),
        ("{% set n = namespace(s='x') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", MEMORY),
        ("{{ messages | tojson(indent=1000000000) }}", MEMORY),
        ("{{ 'x' * 1000000 }}", "writes 1,000,0"),
        (LOOPS, TIME),
        ("{% macro f(n) %}{% if n %}{% set a = f(n - 1) ~ f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}", TIME),
        ("{{ (messages | length + 1) ** 99999999 > 0 }}", f"({TIME}|{MEMORY})"),
    ],
)
def test_a_template_that_passes_a_limit_is_named_and_the_next_one_renders(code, cause):
    with pytest.raises(InputError, match=f"The chat template 't.jinja' {cause}.* starts with .*w1 w2"):
        text_of(on_real_records(code), MESSAGES)
    assert text_of(PLAIN, MESSAGES) == "<s> user w1 w2 </s> <s> assistant w3 </s> "


def test_a_long_conversation_has_room_and_time():
    messages = [{"role": "user", "content": "é😀 " * 3_000_000}, *MESSAGES[1:], *MESSAGES * 2000]
    [[example]] = renderer(PLAIN).render_examples([chat_of(messages)], "assistant")
    assert example.text == "".join(f"<s> {m['role']} {m['content']} </s> " for m in messages)
    assert len(example.spans) == 2001


def test_replies_that_were_never_read_do_not_answer_the_next_question():
    unfinished = renderer(PLAIN).render_examples([chat_of(MESSAGES)] * 3, "all")
    next(unfinished)
    assert text_of(PLAIN, MESSAGES[:1]) == "<s> user w1 w2 </s> "


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (MULTIPLIES + PLAIN, []),
        (on_real_records(MULTIPLIES), []),
        (on_real_records(LOOPS), ["--dry-run"]),
        (on_real_records(MULTIPLIES), ["--workers", 1, "--on-bad-record", "skip"]),
    ],
    ids=["on its trial", "in the driver", "in a dry run", "on a worker"],
)
def test_the_command_stops_under_its_ceiling(tmp_path, words_json, out, text, flags):
    (template := tmp_path / "t.jinja").write_text(text)
    source = write_jsonl(tmp_path / "in.jsonl", [{"messages": MESSAGES}] * 50)
    words = ["tokenize", source, "--chat", "messages", "--chat-template", template, "--tokenizer", words_json]
    words += ["--output", out, "--memory", "600MB", "--dashboard", "off", *flags]
    peak = 0
    with psutil.Popen(command(*words), stderr=subprocess.PIPE, text=True) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, held_by([driver, *driver.children(recursive=True)]))
                driver.wait(0.05)
        errors = driver.stderr.read()
    assert (driver.wait(), "t.jinja" in errors, "Traceback" in errors) == (2, True, False)
    assert 0 < peak < 600 * 10**6


@pytest.mark.parametrize(
    "columns", [{"chat": "a"}, {"prompt": "p", "completion": "c"}, {"chosen": "a", "rejected": "b"}]
)
def test_a_stream_stops_too(tmp_path, columns):
    (template := tmp_path / "t.jinja").write_text(on_real_records(MULTIPLIES))
    other = [MESSAGES[0], {"role": "assistant", "content": "w4"}]
    source = write_jsonl(tmp_path / "in.jsonl", [{"a": MESSAGES, "b": other, "p": MESSAGES[:1], "c": MESSAGES[1:]}])
    with pytest.raises(InputError, match=MEMORY):
        list(tokenmill.stream(source, tokenizer=word_tokenizer(), chat_template=template, batch_size=1, **columns))


def test_many_long_renderings_stop_at_the_ceiling_and_leave_no_process(tmp_path, out):
    (template := tmp_path / "t.jinja").write_text("{{ 'x' * 60000 }} " + PLAIN)
    source = write_jsonl(tmp_path / "in.jsonl", [{"messages": MESSAGES}] * 5000)
    before = set(psutil.Process().children())
    with pytest.raises(InputError, match="too small for the text that the chat template writes"):
        tokenmill.tokenize(
            source, chat="messages", chat_template=template, tokenizer=word_tokenizer(), output=out, memory="500MB"
        )
    assert set(psutil.Process().children()) <= before
