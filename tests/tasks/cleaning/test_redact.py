import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read, write_jsonl

import tokenmill
from tokenmill.tasks.cleaning.redact import redact

EMAIL, IP, IPV6 = "email@example.com", "192.0.2.1", "2001:db8::1"


@pytest.mark.parametrize(
    ("form", "address", "stand_in"),
    [
        ("Write to {}.", "Jo.O'Neil+news@mail.some-host.co.uk", EMAIL),
        ("<mailto:{}>, '{}'", "a_b@c.de", EMAIL),
        ("请写信给{}谢谢", "wang@qq.com", EMAIL),
        ("{}", "müller@bücher.example", EMAIL),
        ("From {}. Or {}:80, http://{}/a", "8.8.4.4", IP),
        ("地址{}是", "10.0.200.255", IP),
        ("addr:{} [{}]:80", "2a00:1450:4001:81b::200e", IPV6),
        (r'"Hi\n{}\t{}\u003c{}"', "bob@corp.com", EMAIL),
        (r'"Hi\n{}\t{}\u003c{}"', "93.184.216.34", IP),
        (r'"Hi\r\n{}"', "2a00:1450:4001:81b::200e", IPV6),
        (r"CORP\{}", "user@corp.com", EMAIL),
        *(("Or {}, then.", one, EMAIL) for one in ("bob＠corp.com", "bob.@my_host.jp", "cy\xadril@co\u200brp.com")),
        ("{}%eth0", "fe80::1", IPV6),
        ("at {}.", "2607:F8B0:4005:0805:0000:0000:0000:200E", IPV6),
    ],
)
def test_an_address_becomes_its_stand_in(form, address, stand_in):
    counts = Counter()
    assert redact(form.replace("{}", address), ["email", "ip"], counts) == form.replace("{}", stand_in)
    assert counts.total() == form.count("{}")


def test_what_only_looks_like_an_address_stays():
    text = "@user icon@2x.png pkg@1.2.3 a @ b.c v1.2.3.4 1.2.3.4.5 999.1.1.1"
    text += " 127.0.0.1 255.255.0.0 A::B x[2000::2] 2024:10:11:12 " + r"\n@app.route"
    for kept in (text, "a." * 200_000 + "@", "a" * 400_000 + "@", "@" + "a." * 200_000):
        assert redact(kept, ["email", "ip"], Counter()) == kept
    assert redact("a@b.org 8.8.8.8", ["ip"], Counter()) == f"a@b.org {IP}"


def test_every_form_of_a_text_is_redacted(tmp_path):
    messages = [{"role": "user", "content": "Mail\njo@a.org"}, {"role": "assistant", "content": "Done."}]
    records = [
        {"messages": form, "system": "I am me@a.org"} for form in (messages, json.dumps(messages), repr(messages))
    ]
    pq.write_table(pa.Table.from_pylist(records[:1]), tmp_path / "b.parquet")
    found = read([write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "b.parquet"], chat="messages", redact="email")
    assert [("a.org" in str(row), str(row).count(EMAIL)) for row in found.rows] == [(False, 2)] * 4

    source = write_jsonl(tmp_path / "c.jsonl", [{"Title": "jo@a.org", "Text": "me@a.org", "meta": {"body": "x@a.org"}}])
    found = read(source, text="{Title}: {meta.body}", keep="Title", redact="email")
    assert (found.texts, found.kept("Title")) == ([f"{EMAIL}: {EMAIL}"], [EMAIL])
    [record] = tokenmill.read(source, redact="email").compute(scheduler="sync")
    assert (record["Text"], "text" in record) == (EMAIL, False)
