"""Seeded random files, whole and damaged, against the standard library and pyarrow.

TOKENMILL_FUZZ_SEEDS sets how many seeds each test takes.
"""

import csv
import io
import json
import os
import random
import re
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read

from tokenmill import InputError
from tokenmill.tasks.common.memory import OutOfMemory, TaskMemory
from tokenmill.tasks.sources.formats import chunks, parquet
from tokenmill.tasks.sources.formats.arrow import read_ipc_layout, scan_messages

SEEDS = range(int(os.environ.get("TOKENMILL_FUZZ_SEEDS", "12")))
PARTS = [*'ab  ,;|\t""\\\\\n\n[]{}:', "\r\n", "é", "文", "😀", "\u2028", "\0", '\\"', '","', "},{"]
A_WORKER = TaskMemory(10**9)

pytestmark = pytest.mark.parametrize("seed", SEEDS)


@pytest.fixture
def rng(seed, monkeypatch):
    """It also makes the chunks of a piece a few bytes long, so that records straddle them."""
    rng = random.Random(seed)
    tiny, whole = rng.choice([1, 2, 3, 7, 50, 10**6]), chunks.read_chunks

    def read_chunks(*arguments, **options):
        for data, offset, done in whole(*arguments, **options):
            step = len(data) if options else tiny  # a look at the start of a file names its own size
            yield from (chunks.Chunk(data[at : at + step], offset + at, done) for at in range(0, len(data), step))

    for module in ("chunks", "csv", "frames"):
        monkeypatch.setattr(f"tokenmill.tasks.sources.formats.{module}.read_chunks", read_chunks)
    return rng


def text_of(rng, longest=8):
    return "".join(rng.choices(PARTS, k=rng.randint(0, longest)))


def damaged(rng, data, marks=b'",\n\r\\[]{}\xff\0'):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randint(1, 8)]
        case 2:
            data.insert(at, rng.choice(marks))
        case 3:
            data[at] = rng.choice(marks)
        case 4:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def outcome(rng, path, data, **settings):
    """The texts, or None if the file is refused. Either must hold at any partition size."""
    path.write_bytes(data)
    results = []
    for size in (rng.randint(1, 20), rng.randint(1, len(data) + 1), 10**7):
        try:
            results.append(read(path, memory=A_WORKER, partition_size=size, on_empty="keep", **settings).texts)
        except InputError as error:
            results.append(None if str(path) in str(error) else error)
        except OutOfMemory:  # a damaged length
            results.append(None)
    assert results[0] == results[1] == results[2], data
    return results[0]


def test_csv(rng, tmp_path):
    delimiter, escape = rng.choice(",;\t|"), rng.choice(["double", "backslash"])
    dialect = {"delimiter": delimiter, "lineterminator": rng.choice(["\n", "\r\n"])}
    if escape == "backslash":
        dialect |= {"doublequote": False, "escapechar": "\\", "quoting": csv.QUOTE_ALL}
    rows = [["id", "text", "more"], *([str(n), text_of(rng), text_of(rng)] for n in range(rng.randint(1, 12)))]
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    header, newline, body = buffer.getvalue().encode().partition(b"\n")
    ours = partial(outcome, rng, tmp_path / "in.csv", quote_escape=escape)
    assert ours(header + newline + body) == [row[1] for row in rows[1:]]

    data = header + newline + damaged(rng, body)
    if (texts := ours(data)) is not None and escape == "double":
        parsed = csv.reader(io.StringIO(data.decode(errors="replace"), newline=""), strict=True, **dialect)
        assert texts == [row[1] for row in parsed if len(row) == 3 or "".join(row).strip()][1:]


def value_of(rng, depth=0):
    kind = rng.randrange(4 if depth < 3 else 2)
    if kind < 2:
        return text_of(rng) if kind else rng.choice([None, True, -1.5e30, 7])
    items = [value_of(rng, depth + 1) for _ in range(rng.randrange(3))]
    return items if kind == 2 else {text_of(rng): item for item in items}


@pytest.mark.parametrize("layout", ["array", "lines"])
def test_json(rng, tmp_path, layout):
    records = [{"other": value_of(rng), "text": text_of(rng)} for _ in range(rng.randint(2, 10))]
    dumps = partial(json.dumps, ensure_ascii=rng.random() < 0.5)
    whole = dumps(records, indent=rng.choice([None, 0, 2])) if layout == "array" else "\n".join(map(dumps, records))
    ours = partial(outcome, rng, tmp_path / "in.json")
    assert ours(whole.encode()) == [record["text"] for record in records]

    data = damaged(rng, whole.encode())
    if texts := ours(data):
        try:
            parsed = json.loads(data) if layout == "array" else list(map(json.loads, data.splitlines()))
        except ValueError:  # we pass over a spare comma or a blank line, which loses no text
            assert texts == [record["text"] for record in records], data
        else:
            assert texts == [record.get("text", "") for record in parsed]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text(rng, tmp_path, encoding):
    text = "first " + text_of(rng, 80)
    ours = partial(outcome, rng, tmp_path / "in.txt")
    lines = [re.sub(r"\r?\n\Z", "", line) for line in io.StringIO(text, newline="\n")]
    assert ours(text.encode(encoding)) == lines
    marked = "\n".join(line if line.strip(" \t") else "" for line in lines)
    assert ours(text.encode(encoding), split_by="paragraph") == re.split(r"\n{2,}", marked.strip("\n"))

    data = text[:6].encode() + damaged(rng, f"{text[6:]}.".encode())
    is_utf8 = data.decode(errors="ignore").encode() == data
    assert ours(data, split_by="file") == ([data.decode()] if is_utf8 else None)


def table_of(rng):
    count = rng.randint(1, 60)
    texts = pa.array([rng.choice([None, "same", text_of(rng, 30)]) for _ in range(count)], pa.string())
    texts = rng.choice([texts, texts.cast(pa.large_string()), texts.cast(pa.string_view()), texts.dictionary_encode()])
    return pa.table({"before": [[n] for n in range(count)], "text": texts})


def texts_in(table):
    return [text or "" for text in table["text"].to_pylist()]


def test_parquet(rng, tmp_path, monkeypatch):
    for name in ("SMALL_CHUNK_BYTES", "TINY_CHUNK_BYTES"):  # so that every page's header is read
        monkeypatch.setattr(parquet, name, 0)
    table, buffer = table_of(rng), io.BytesIO()
    options = {
        "compression": rng.choice(["none", "snappy", "zstd"]),
        "use_dictionary": rng.random() < 0.5,
        "data_page_version": rng.choice(["1.0", "2.0"]),
        "write_page_checksum": rng.random() < 0.5,
    }
    pq.write_table(
        table, buffer, rng.randint(10, 60), data_page_size=rng.randint(1, 300), write_batch_size=4, **options
    )
    ours = partial(outcome, rng, tmp_path / "in.parquet")
    assert ours(buffer.getvalue()) == texts_in(table)
    first = pq.ParquetFile(buffer)
    chunk = first.metadata.row_group(0).column(1)
    longest = max(len(text.encode()) for text in texts_in(first.read_row_group(0)))
    assert longest <= parquet.page_costs(buffer, chunk).page_bytes < chunk.total_uncompressed_size

    data = damaged(rng, buffer.getvalue(), range(256))
    if (texts := ours(data)) is not None:
        assert len(texts) == len(table)
        assert texts == texts_in(table) or texts == texts_in(pq.ParquetFile(io.BytesIO(data)).read(["text"]))


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_arrow(rng, tmp_path, kind):
    table, buffer = table_of(rng), io.BytesIO()
    options = pa.ipc.IpcWriteOptions(compression=rng.choice([None, "lz4", "zstd"]))
    batches = table.to_batches(rng.randint(5, 60))
    with getattr(pa.ipc, f"new_{kind}")(buffer, table.schema, options=options) as writer:
        writer.write_table(pa.Table.from_batches(batches))
    ours = partial(outcome, rng, tmp_path / "in.arrow")
    assert ours(buffer.getvalue()) == texts_in(table)
    contents = read_ipc_layout(buffer, len(buffer.getvalue()))
    counts = [message.rows for message in scan_messages(buffer, contents.start, contents.end)]
    assert [count for count in counts if count is not None] == list(map(len, batches))

    data = damaged(rng, buffer.getvalue(), range(256))
    if (texts := ours(data)) not in (None, texts_in(table)):
        only_text = pa.ipc.IpcReadOptions(included_fields=[1])
        assert texts == texts_in(getattr(pa.ipc, f"open_{kind}")(data, options=only_text).read_all())
