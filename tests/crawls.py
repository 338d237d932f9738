"""Articles that pass the quality filters, and WARC files as warcio writes them."""

import functools
import html
import io
import pydoc_data.topics
import random
import re

from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

DATE = "2026-01-02T03:04:05Z"
GERMAN = (
    "Am frühen Morgen fuhr der Zug langsam durch das Tal, während über den Wäldern noch Nebel hing. Viele Reisende "
    "schliefen, andere lasen Zeitung oder blickten schweigend hinaus. Später öffnete sich die Landschaft, und man sah "
    "kleine Dörfer mit roten Dächern. Niemand wusste genau, wann wir ankommen würden. Doch das störte keinen von uns."
)
RUSSIAN = (
    "Рано утром поезд медленно шёл по долине, а над лесом ещё висел туман. Многие пассажиры спали, другие читали "
    "газеты или молча смотрели в окно. Потом показались маленькие деревни с красными крышами."
)
CHINESE = (
    "清晨，火车缓缓驶过山谷，森林上空还笼罩着薄雾。许多旅客在睡觉，有的在看报纸，有的静静地望着窗外。"
    "后来，远处出现了红色屋顶的小村庄。"
)


@functools.cache
def sentences():
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = re.findall(r"(?<=\. )[A-Z][a-z]* [a-z ,]{60,160}\.(?= )", text)
    return sorted({sentence[:25]: sentence for sentence in found}.values())


def article(seed, lines=6):
    """English paragraphs of two sentences each. No two seeds give near duplicates."""
    chosen = random.Random(seed).sample(sentences(), 2 * lines)
    return "\n".join(f"{first} {second}" for first, second in zip(chosen[::2], chosen[1::2], strict=True))


def page(text, head=""):
    body = "".join(f"<p>{html.escape(line)}</p>" for line in text.split("\n"))
    menu = '<nav><a href="/">Home</a></nav><script>if (a<b) go()</script>'
    return f"<!doctype html><html><head>{head}<title>T</title></head><body>{menu}{body}<footer>Legal</footer>"


def extracted(text):
    return text.replace("\n", "\n\n")


def record(body, url="http://example.org/", kind="response", status="200 OK", gzip=True, warc=None, **headers):
    """One record's bytes. Keywords are HTTP headers."""
    body = body.encode() if isinstance(body, str) else body
    fields = {"Content-Type": "text/html"} | {name.replace("_", "-").title(): value for name, value in headers.items()}
    http = StatusAndHeaders(status, [item for item in fields.items() if item[1]], "HTTP/1.1")
    writer = WARCWriter(sink := io.BytesIO(), gzip=gzip)
    given = {"WARC-Date": DATE, "WARC-Record-ID": "<urn:uuid:0>", **(warc or {})}
    options = {"http_headers": http} if kind == "response" else {"warc_content_type": fields["Content-Type"]}
    writer.write_record(
        writer.create_warc_record(url, kind, io.BytesIO(body), len(body), warc_headers_dict=given, **options)
    )
    return sink.getvalue()


def records(texts, gzip=True):
    """A response for each text, and the metadata that crawlers put after it."""
    note = {"kind": "metadata", "content_type": "application/warc-fields", "gzip": gzip}
    return [
        record(page(text), f"http://example.org/{number}", gzip=gzip) + record("fetchTimeMs: 1\r\n", **note)
        for number, text in enumerate(texts)
    ]


def write_crawl(path, texts):
    path.write_bytes(b"".join(records(texts, gzip=path.suffix == ".gz")))
    return path
