"""HTML, as the one column `text`: a file is one record, and resiliparse extracts its main text.

A crawl always has pages that cannot be used. They are counted under a reason, and do not stop the run.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.errors import InputError, RecordError, drop_as
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.common.units import MiB, format_bytes
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.formats.chunks import BYTE_ORDER_MARKS, content_blocks
from tokenmill.tasks.sources.partition import Piece, RawBatch
from tokenmill.tasks.sources.protocol import FileHead
from tokenmill.tasks.sources.request import ReadRequest

PAGE_REASONS = DAMAGED, HTTP_STATUS, NOT_HTML, BAD_ENCODING, TOO_LARGE, TOO_NESTED = (
    *("damaged", "http_status", "not_html"),
    *("bad_encoding", "too_large", "too_nested"),
)

LONGEST_PAGE_BYTES = 8 * MiB  # Common Crawl cuts a page off at 5 MiB
MOST_ELEMENTS, DEEPEST = 200_000, 1000  # the time to parse a page grows with the square of its depth
BYTE_COST, ELEMENT_COST = 8, 450

# Scripts, styles and comments are matched only to be passed over.
TAG = re.compile(
    r"<(?:(?:script|style)\b(?:[^<]++|<(?!/s))*+|!--(?:[^-]++|-(?!->))*+|(/?)([a-z][^\s/>]*+)(?:[^>/]++|/(?!>))*+(/?))",
    re.IGNORECASE | re.ASCII,
)
# A page may leave these open without getting deeper.
UNNESTED = frozenset(
    ("area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source", "track", "wbr")
) | {"a", "colgroup", "dd", "dt", "li", "option", "p", "tbody", "td", "th", "tr"}
FORMATTING = frozenset(("b", "big", "code", "em", "font", "i", "s", "small", "strike", "strong", "tt", "u"))
BLOCKS = frozenset(("p", "div", "li", "dd", "dt"))  # the parser copies into each the formatting that is still open
# resiliparse takes any list near the top of the content for a menu, and judges a deeper one by its links. So each list
# is wrapped in an element that pages hardly use.
MENU_DEPTH = 4
LIST_START, LIST_END = re.compile(r"<[uU][lL](?=[\s>])"), re.compile(r"</[uU][lL]\s*>")
XHTML = "www.w3.org/1999/xhtml"
# An HTML parser would take the rest of the page for the content of these.
SELF_CLOSED = re.compile(r"<(script|style|title|textarea|iframe)\b[^<>]*/>")
NON_ASCII_RUN = re.compile(rb"[\x80-\xff]{4}")


def head(file: File, request: ReadRequest) -> FileHead:
    """The one column `text`."""
    check_web_extra(file)
    return FileHead({"text": pa.string()})


def needs_extracts(file: File, request: ReadRequest) -> bool:
    """A page is one record, and is never split."""
    return False


def split(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """The whole file."""
    return iter([Piece(file, file.size)])


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The page's main text."""
    check_web_extra(piece.file)
    request.require_columns(piece.file.path, ["text"])
    page = b""
    for _, data in content_blocks(piece.file, 0, None):
        if len(page := page + data) > LONGEST_PAGE_BYTES:
            break
    try:
        text, faults = extract_main_text(page, request.settings.encoding, memory), {}
    except RecordError as error:
        text, faults = "", {0: error.fault}
    yield RawBatch({"text": [text]}, np.zeros(1, np.int64), piece.size, faults)


def locate(piece: Piece, request: ReadRequest, positions: Sequence[int]) -> list[str]:
    """Describe positions by their byte."""
    return [f"byte {position}" for position in positions]


def check_web_extra(file: File) -> None:
    """Raise InputError unless the libraries for WARC and HTML are installed."""
    if not (find_spec("fastwarc") and find_spec("resiliparse")):
        raise InputError(
            "reading WARC or HTML needs the web extra.",
            "Run this in a clone of tokenmill, for each worker too: pip install '.[web]'",
            place=file.path,
        )


def skipped_page_error(reason: str) -> RecordError:
    """The error that drops a page, and counts it under a reason."""
    return RecordError(*drop_as(reason))


def extract_main_text(page: bytes, charset: str | None, memory: TaskMemory) -> str:
    """A page's text without its menus and footers. `charset` is what its server says. RecordError skips it."""
    from resiliparse.extract.html2text import extract_plain_text

    html = decode_page(page, charset)
    if "\0" in html[:1024] or html.startswith("%PDF-"):
        raise skipped_page_error(NOT_HTML)
    if XHTML in html[:2048]:
        html = SELF_CLOSED.sub(r"<\1></\1>", html)
    html = LIST_END.sub(rf"\g<0>{'</hgroup>' * MENU_DEPTH}", LIST_START.sub(rf"{'<hgroup>' * MENU_DEPTH}\g<0>", html))
    memory.require(len(page) * BYTE_COST + _count_elements(html) * ELEMENT_COST, f"a page of {format_bytes(len(page))}")
    return extract_plain_text(html, main_content=True, alt_texts=False)


def decode_page(page: bytes, charset: str | None) -> str:
    """Decode a page by the first encoding that fits it, since many name a wrong one. RecordError skips it."""
    if len(page) > LONGEST_PAGE_BYTES:
        raise skipped_page_error(TOO_LARGE)
    for encoding in _list_encodings(page, charset):
        with suppress(UnicodeError, LookupError):
            # A crawler may have cut the page off within a character.
            return codecs.getincrementaldecoder(encoding)().decode(page).removeprefix("\ufeff")
    raise skipped_page_error(BAD_ENCODING)


def _list_encodings(page: bytes, charset: str | None) -> Iterator[str]:
    from resiliparse.parse.encoding import detect_encoding, map_encoding_to_html5

    yield from (name for name, mark in BYTE_ORDER_MARKS.items() if page.startswith(mark))
    yield "iso2022_jp" if b"\x1b$B" in page and page.isascii() else "utf-8"
    mostly_utf8 = page.decode(errors="ignore")
    if 4 * (len(page) - len(mostly_utf8.encode())) < len(mostly_utf8.encode()) - len(mostly_utf8):
        return  # it is UTF-8 with some broken bytes, of which any other encoding would make garbage
    for named in (detect_encoding(page, from_html_meta=True), charset and map_encoding_to_html5(charset, False)):
        # Servers say Latin-1 by default, and that decodes anything. Its languages have no runs of accents.
        if named and not (named == "cp1252" and NON_ASCII_RUN.search(page)):
            yield named
    yield detect_encoding(page) or "utf-8"


def _count_elements(html: str) -> int:
    """Estimate the elements that parsing makes. Skips the page if they are too many or too deep."""
    if (elements := html.count("<") - html.count("</")) > MOST_ELEMENTS:
        raise skipped_page_error(TOO_LARGE)
    if elements <= DEEPEST // 2:
        return elements
    unclosed, depth, formatting = dict[str, int](), 0, 0
    for closes, name, closes_itself in TAG.findall(html.lower()):
        if name in BLOCKS:
            elements += formatting
        if not name or name in UNNESTED or (closes_itself and name != "div") or (closes and not unclosed.get(name)):
            continue
        step = -1 if closes else 1
        unclosed[name] = unclosed.get(name, 0) + step
        depth, formatting = depth + step, formatting + step * (name in FORMATTING)
        if depth > DEEPEST:
            raise skipped_page_error(TOO_NESTED)
    if elements > MOST_ELEMENTS:
        raise skipped_page_error(TOO_NESTED)
    return elements
