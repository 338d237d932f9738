"""WARC, WET and HTML. warcio writes the files, and says which records they have."""

import gzip
import io
import lzma
import random
import zlib

import brotli
import pytest
from crawls import CHINESE, DATE, GERMAN, RUSSIAN, article, extracted, page, record, records, write_crawl
from support import read
from warcio.archiveiterator import ArchiveIterator

from tokenmill import InputError
from tokenmill.tasks.sources.formats import html

TEXTS = [article(seed) for seed in range(40)]
EXTRACTED = list(map(extracted, TEXTS))


@pytest.fixture
def crawl(tmp_path):
    def crawl(*parts, name="a.warc.gz", **options):
        (tmp_path / name).write_bytes(b"".join(parts))
        return read(tmp_path / name, keep="url", **options)

    return crawl


@pytest.mark.parametrize("name", ["a.warc", "A.WARC.GZ"])
@pytest.mark.parametrize("size", [1, 9000, 10**8])
def test_each_page_comes_once_at_the_offset_that_warcio_gives(tmp_path, name, size):
    (path := tmp_path / name).write_bytes(b"".join(records(TEXTS, gzip=name.endswith("GZ"))))
    found = read(path, keep=["url", "date"], partition_size=size)
    iterator = ArchiveIterator(io.BytesIO(path.read_bytes()))
    theirs = [
        (one.rec_headers["WARC-Target-URI"], iterator.get_record_offset())
        for one in iterator
        if one.rec_type == "response"
    ]
    assert list(zip(found.kept("url"), (row["position"] for row in found.rows), strict=True)) == theirs
    assert (found.texts, set(found.kept("date")), found.skipped) == (EXTRACTED, {DATE}, {})
    assert (len(found.partitions) > 4) == (size < 10**8)


@pytest.mark.parametrize(
    ("name", "compress"), [("a.warc.gz", gzip.compress), ("a.warc.xz", lzma.compress), ("a", bytes)]
)
def test_a_file_may_be_compressed_as_a_whole_or_have_no_suffix(crawl, name, compress):
    assert crawl(compress(b"".join(records(TEXTS, gzip=False))), name=name).texts == EXTRACTED


@pytest.mark.parametrize("is_gzipped", [True, False])
def test_a_crawl_inside_a_record_is_not_taken_for_the_files_own(crawl, is_gzipped):
    rng = random.Random(0)
    inner = b"".join(record(rng.randbytes(3000), gzip=is_gzipped) for _ in range(100))
    first, last = records(TEXTS[:2], is_gzipped)
    outer = record(inner, content_type="application/warc", gzip=False)
    outer = gzip.compress(outer, 0) if is_gzipped else outer  # as deflate stores what it cannot shrink
    assert outer.count(b"\x1f\x8b\x08" if is_gzipped else b"WARC/1.0") > 50
    found = crawl(first, outer, last, partition_size=20_000)
    assert (found.texts, found.skipped) == (EXTRACTED[:2], {"not_html": 1})


def test_a_wet_file_gives_its_text_as_it_is_and_is_left_out_beside_its_warc(crawl, tmp_path):
    wet = record(f"<b>{CHINESE}\nline", kind="conversion", content_type="text/plain")
    assert crawl(wet, name="a.warc.wet.gz").texts == [f"<b>{CHINESE}\nline"]
    write_crawl(tmp_path / "a.warc.gz", TEXTS[:1])
    assert (found := read(tmp_path)).texts == EXTRACTED[:1]
    assert "a.warc.wet.gz" in found.notes[0]


@pytest.mark.parametrize("is_gzipped", [True, False])
def test_a_file_that_is_cut_off_anywhere_gives_its_whole_records_and_counts_the_last(crawl, is_gzipped):
    first, second = (record(page(text), gzip=is_gzipped) for text in TEXTS[:2])
    for length in [*range(1, 12), *range(12, len(second) - 4, 37)]:
        found = crawl(first, second[:length])
        assert (found.texts, found.skipped) == (EXTRACTED[:1], {"damaged": 1}), length
    assert crawl(first[: len(first) // 2]).skipped == {"damaged": 1}


@pytest.mark.parametrize("size", [9000, 10**8])
def test_a_damaged_member_costs_one_record(crawl, size):
    parts, rng = [record(page(text)) for text in TEXTS], random.Random(0)
    for _ in range(20):
        number = rng.randrange(1, len(parts))
        damaged = bytearray(parts[number])
        damaged[rng.choice([0, -6, rng.randrange(20, len(damaged) - 9)])] ^= 0x55
        found = crawl(*parts[:number], damaged, *parts[number + 1 :], partition_size=size)
        assert (found.texts, found.skipped) == (EXTRACTED[:number] + EXTRACTED[number + 1 :], {"damaged": 1})


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.replace(b"WARC/1.0", b"WARX/1.0"),
        lambda data: data.replace(b"Content-Length", b"Content-Lenght"),
        lambda data: data.replace(b"<p>", b"<p>more than its length says"),
        lambda data: bytes(len(data)),
    ],
)
def test_a_damaged_record_of_a_plain_file_costs_one_record(crawl, damage):
    first, second, third = (record(page(text), gzip=False) for text in TEXTS[:3])
    found = crawl(first, damage(second), third, name="a.warc")
    assert (found.texts, found.skipped) == ([EXTRACTED[0], EXTRACTED[2]], {"damaged": 1})


def chunked(data):
    return b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data)


@pytest.mark.parametrize(
    ("encode", "headers"),
    [
        (gzip.compress, {"content_encoding": "gzip"}),
        (zlib.compress, {"content_encoding": "deflate"}),
        (brotli.compress, {"content_encoding": "br"}),
        (lambda data: chunked(gzip.compress(data)), {"content_encoding": "gzip", "transfer_encoding": "chunked"}),
        (bytes, {"content_encoding": "gzip", "transfer_encoding": "chunked"}),  # the crawler has decoded it
        (bytes, {"content_type": None}),
        (bytes, {"content_type": "Application/XHTML+XML; charset=nonsense"}),
        (bytes, {"content_type": "text/plain", "warc": {"WARC-Identified-Payload-Type": "text/html"}}),
        (bytes, {"kind": "resource"}),
    ],
)
def test_a_page_is_read_however_it_was_sent(crawl, encode, headers):
    assert crawl(record(encode(page(TEXTS[0]).encode()), **headers)).texts == EXTRACTED[:1]


@pytest.mark.parametrize(
    ("text", "encoding"), [(GERMAN, "cp1252"), (RUSSIAN, "cp1251"), (RUSSIAN, "koi8-r"), (CHINESE * 3, "gbk")]
)
def test_a_charset_may_be_right_wrong_or_missing(crawl, text, encoding):
    meta = '<meta charset="{}">'.format
    pages = [
        record(page(text).encode(encoding), content_type=f"text/html; charset={encoding}"),
        record(page(text).encode(encoding), content_type="text/html; charset=utf-8"),
        record(page(text).encode(encoding), content_type="text/html; charset=ISO-8859-1"),
        record(page(text).encode(encoding)),
        record(page(text, meta(encoding)).encode(encoding), content_type="text/html; charset=ISO-8859-1"),
        record(page(text, meta("utf-8")).encode(encoding)),
        record(page(text, meta(encoding)), content_type=f"text/html; charset={encoding}"),
        record(page(text).encode("utf-16")),
    ]
    assert crawl(*pages).texts == [text] * len(pages)


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("http_status", lambda: record(page("Gone."), status="404 Not Found")),
        ("not_html", lambda: record(b"%PDF-1.4 text", content_type="application/pdf")),
        ("not_html", lambda: record(b"%PDF-1.4 text")),
        ("not_html", lambda: record(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\xff\xfe\x81")),
        ("not_html", lambda: record("User-agent: *", content_type=None)),
        ("bad_encoding", lambda: record(page(RUSSIAN).encode().replace(b"<p>", b"<p>\xff"))),
        ("damaged", lambda: record(b"\x1f\x8b\x08 no gzip", content_encoding="gzip")),
        ("too_large", lambda: record(gzip.compress(b"a" * 10**8, 1), content_encoding="gzip")),
        ("too_large", lambda: record(b"<p>" + b"a" * 10**7)),
        ("too_large", lambda: record("<p>a" * 300_000)),
        ("too_nested", lambda: record("<div>" * 100_000 + "deep")),
        ("too_nested", lambda: record("<DIV></span>" * 5000 + "deep" + "</DIV>" * 5000)),
        ("too_nested", lambda: record("".join(f"<p><b id={n}>a</p>" for n in range(900)))),
        ("empty", lambda: record("<html><script>app()</script>")),
    ],
)
def test_a_page_that_cannot_be_used_is_counted_and_stops_nothing(crawl, reason, make):
    found = crawl(make(), *records(TEXTS[:1]))
    assert (found.texts, found.skipped) == (EXTRACTED[:1], {reason: 1})


def test_sloppy_markup_is_not_taken_for_deep(crawl):
    script, picture = "<script>" + "a<b;" * 3000 + "</script>", "<svg>" + "<path/>" * 3000 + "</svg>"
    [text] = crawl(record(page(TEXTS[0]) + script + picture + "<table>" + "<tr><td>x<br>" * 3000)).texts
    assert text.startswith(EXTRACTED[0])


def test_html_files_are_read_unless_they_lie_beside_other_data(tmp_path):
    (tmp_path / "a.html").write_text(page(TEXTS[0]))
    (tmp_path / "b.HTM.gz").write_bytes(gzip.compress(page(GERMAN).encode("cp1252")))
    (tmp_path / "README.md").write_text("About these pages.")
    assert read(tmp_path).texts == [EXTRACTED[0], GERMAN]
    (tmp_path / "c.txt").write_text("text")
    assert (found := read(tmp_path)).texts == ["About these pages.", "text"]
    assert "Left out 2 HTML files" in found.notes[0]
    assert read(f"{tmp_path}/*.html").texts == EXTRACTED[:1]
    (tmp_path / "README.md").unlink()
    with pytest.raises(InputError, match="2 HTML files beside 'c.txt', and either could be the data"):
        read(tmp_path)


def test_no_record_of_a_cut_off_member_goes_uncounted(crawl):
    member = gzip.compress(b"".join(record(page(article(seed)), gzip=False) for seed in range(1, 4)))
    found = crawl(record(page(article(0))), member[:-100])
    assert (len(found.texts), found.skipped) == (2, {"damaged": 2})


def test_what_is_no_warc_and_a_missing_extra_stop_the_run(crawl, monkeypatch):
    with pytest.raises(InputError, match="a.warc: it does not start with a WARC record"):
        crawl(b"<html>Access denied</html>", name="a.warc")
    with pytest.raises(InputError, match="is no plain text, but warc"):
        crawl(*records(TEXTS[:1]), format="text")
    monkeypatch.setattr(html, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"needs the web extra.*pip install '\.\[web\]'"):
        crawl(*records(TEXTS[:1]))


@pytest.mark.parametrize("lost", [3, 50, 700, 1500])
@pytest.mark.parametrize("size", [1500, 10**6])
def test_a_record_that_is_shorter_than_it_claims_takes_no_other_with_it(tmp_path, lost, size):
    texts = [article(0), *TEXTS[:3]]
    first, *others = (record(page(text), gzip=False) for text in texts)
    (path := tmp_path / "a.warc").write_bytes(b"".join([others[0], first[: -4 - lost], *others]))
    found = read(path, partition_size=size)
    assert (found.texts, found.skipped) == ([EXTRACTED[0], *EXTRACTED[:3]], {"damaged": 1})
    path.write_bytes(b"".join([first.replace(b"Content-Length: ", b"Content-Length: 99", 1), *others]))
    assert read(path, partition_size=size).texts == EXTRACTED[:3]


@pytest.mark.parametrize(
    "wrapper", ["{}", "<main>{}</main>", '<div><div role="main"><section>{}</section></div></div>']
)
def test_a_list_stays_unless_it_is_a_menu_and_xhtml_may_close_any_tag(tmp_path, wrapper):
    head = '<html xmlns="http://www.w3.org/1999/xhtml"><head><title/><script src="a.js"/></head>'
    body = f'<ul><li><a href="/">Home</a></li></ul><p>{GERMAN}</p><ul><li>One thing.</li><li>Another.</li></ul>'
    (tmp_path / "a.xhtml").write_text(f"{head}<body>{wrapper.format(body)}</body></html>")
    assert read(tmp_path).texts == [f"{GERMAN}\n\n  • One thing.\n  • Another."]
