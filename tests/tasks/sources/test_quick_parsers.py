"""pyarrow's parsers give the batches that ours do, or leave the lines to ours."""

import csv
import io
import json
import random
from dataclasses import replace

import pytest
from support import tricky_texts

from tokenmill import InputError
from tokenmill.tasks.common.memory import UNLIMITED
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.reader import RecordReader
from tokenmill.tasks.pipeline.source import open_source
from tokenmill.tasks.sources.formats import csv as csv_format
from tokenmill.tasks.sources.formats import jsonl, quick_json

pytestmark = pytest.mark.slow

JSON_DAMAGE = [
    *(b"\n", b"\r", b" ", b'"', b"\\", b"}", b"{", b",", b"\0", b"\xff", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"}\n{"),
    *(b"\\ud800", b"\\udc00", b"\\u0000", b"\\x", b".5", b"e999", b"0", b"9" * 20, b"null", b"NaN", b"Inf", b"-"),
]
JSON_VALUES = [
    b"Inf",
    b"NaN",
    b"-Infinity",
    b"01",
    b"1.",
    b"1.0",
    b"1e2",
    b"-0",
    b"true",
    b"tru",
    b"null",
    b'"1"',
    b"[]",
]
CSV_DAMAGE = [b"\n", b"\r", b"\r\n", b'"', b'""', b",", b"\t", b" ", b"\0", b"\xff", b"\xef\xbb\xbf", b"\\", b"\n\n"]


def read(path, *, is_quick, **options):
    """All that can be seen of a reading. A transform is what keeps pyarrow out."""
    try:
        source = open_source(path, Settings.parse({"on_bad_record": "skip", **options}), None)
        spec = replace(source.spec, request=replace(source.spec.request, is_transformed=not is_quick))
        readers = [RecordReader(partition, spec, UNLIMITED) for partition in source.partitions(10**9, Folder(""))]
        return [
            (
                [(repr(batch.to_pydict()), batch.nbytes) for batch in reader.batches()],
                reader.skipped,
                reader.bad_records,
            )
            for reader in readers
        ]
    except InputError as error:
        return str(error)


def damaged(rng, content, pieces):
    for _ in range(rng.choice([0, 1, 1, 2])):
        at = rng.randrange(len(content) // 4, len(content))
        content = content[:at] + rng.choice([b"", *pieces]) + content[at + rng.choice([0, 0, 1]) :]
    return content


def counting(monkeypatch, module, name):
    """A list that gets, for each call of a quick parser, whether it took the lines."""
    taken, parse = [], getattr(module, name)

    def counted(*args):
        taken.append(bool(arrays := parse(*args)))
        return arrays

    monkeypatch.setattr(module, name, counted)
    return taken


@pytest.mark.parametrize("long_bytes", [quick_json.LONG_BYTES, 12])
def test_json_lines_are_read_alike(tmp_path, monkeypatch, long_bytes):
    monkeypatch.setattr(quick_json, "LONG_BYTES", long_bytes)
    taken = counting(monkeypatch, jsonl, "parse_json")
    for seed in range(400):
        rng = random.Random(seed)
        records = [
            {"id": 7, "text": text, "meta": {"score": 0.25, "tags": [text[:9]], "none": None}, "ok": True}
            for text in tricky_texts(seed, 4, longest=6)
        ]
        lines = [
            json.dumps(record, ensure_ascii=seed % 2).encode() + rng.choice([b"\n", b"\r\n"]) for record in records
        ]
        if seed % 5 == 0:
            lines[2] = lines[2].replace(rng.choice([b"0.25", b" 7", b"true"]), rng.choice(JSON_VALUES))
        (path := tmp_path / "in.jsonl").write_bytes(damaged(rng, b"".join(lines), JSON_DAMAGE))
        options = rng.choice([{}, {"keep": ["id", "ok"]}, {"text": "{id} {text}"}, {"label": "ok"}])
        assert read(path, is_quick=True, **options) == read(path, is_quick=False, **options), seed
    assert 80 < sum(taken) < len(taken) - 80


def test_a_long_json_string_is_decoded_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "LONG_BYTES", 10**9)  # as if memory were short
    taken = counting(monkeypatch, jsonl, "parse_json")
    text = "".join(tricky_texts(1, 60_000, extra=["😀", "\\", '"']))
    for is_ascii in (True, False):
        records = [{"unused": text, "text": text}, {"unused": "", "text": "short"}]
        lines = (json.dumps(record, ensure_ascii=is_ascii) + "\n" for record in records)
        (path := tmp_path / "in.jsonl").write_text("".join(lines), encoding="utf-8")
        assert read(path, is_quick=True) == read(path, is_quick=False)
    assert taken == [True, True]


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_csv_is_read_alike(tmp_path, monkeypatch, suffix, delimiter):
    taken = counting(monkeypatch, csv_format, "_parse_with_arrow")
    for seed in range(400):
        rng, sink = random.Random(seed), io.StringIO()
        names = rng.choice([["text"], ["id", "text"], ["text", "id", "unused"]])
        rows = [tricky_texts(f"{seed} {row}", len(names), longest=4, extra=['"', delimiter]) for row in range(5)]
        writer = csv.writer(sink, delimiter=delimiter, lineterminator=rng.choice(["\n", "\r\n"]), quoting=seed % 2)
        writer.writerows([names, *rows])
        (path := tmp_path / f"in.{suffix}").write_bytes(damaged(rng, sink.getvalue().encode(), CSV_DAMAGE))
        options = rng.choice([{}, {}, {"keep": names[-1]}, {"no_quotes": True}, {"quote_escape": "double"}])
        assert read(path, is_quick=True, **options) == read(path, is_quick=False, **options), seed
    assert 40 < sum(taken) < len(taken) - 40
