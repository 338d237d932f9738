"""WARC and WET, as the columns `text`, `url` and `date`. A record is a page: a response, a resource or a conversion."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.errors import InputError, RecordError, RecordFault, drop_as
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.formats import html
from tokenmill.tasks.sources.formats.chunks import is_seekable_utf8, peek
from tokenmill.tasks.sources.formats.html import locate, skipped_page_error
from tokenmill.tasks.sources.formats.warc_frames import (
    HELD_BYTES,
    WarcFrame,
    is_gzipped_by_record,
    read_warc_frames,
    split_warc,
)
from tokenmill.tasks.sources.partition import BATCH_BYTES, BATCH_ROWS, Piece, RawBatch
from tokenmill.tasks.sources.protocol import FileHead
from tokenmill.tasks.sources.request import ReadRequest

__all__ = ["head", "locate", "needs_extracts", "read", "split"]

COLUMNS = ("text", "url", "date")
PAGE_TYPES = ("response", "resource", "conversion")
HTML_TYPES = ("text/html", "application/xhtml+xml")
STARTS_WITH_TAG = re.compile(rb"(?:\xef\xbb\xbf)?\s*<")
LOOKS_LIKE_HTML = re.compile(rb"<(?:!doctype html|html|head|body)\b", re.IGNORECASE)
READ_BYTES = 8 * BATCH_BYTES  # of the file for one batch at most, so that pages with no text still show progress


class Page(NamedTuple):
    """A record of the input. One with a fault has no text."""

    position: int
    text: str = ""
    url: str | None = None
    date: str | None = None
    fault: RecordFault | None = None


def head(file: File, request: ReadRequest) -> FileHead:
    """The three columns, once the file's start shows a WARC."""
    html.check_web_extra(file)
    if not is_gzipped_by_record(file) and (start := peek(file, request)).strip() and b"WARC/" not in start:
        raise InputError("it does not start with a WARC record.", "Check the file, or name its --format.", file.path)
    return FileHead(dict.fromkeys(COLUMNS, pa.string()))


def needs_extracts(file: File, request: ReadRequest) -> bool:
    """Whether the file is compressed as a whole, so that it can only be read from its start."""
    return not is_gzipped_by_record(file) and not is_seekable_utf8(file, request)


def split(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """Pieces that end between records."""
    return split_warc(file, request, size)


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The piece's pages. Those that cannot be used have the reason as their fault."""
    html.check_web_extra(piece.file)
    request.require_columns(piece.file.path, COLUMNS)
    pages, text_bytes, read_bytes = list[Page](), 0, 0
    for frame, done_bytes in read_warc_frames(piece, request):
        if page := _read_page(frame, memory):
            pages.append(page)
            text_bytes, read_bytes = text_bytes + len(page.text) + len(page.url or ""), read_bytes + len(frame.data)
        if text_bytes >= BATCH_BYTES or read_bytes >= READ_BYTES or len(pages) == BATCH_ROWS:
            yield _to_batch(pages, request, done_bytes)
            pages, text_bytes, read_bytes = [], 0, 0
    if pages:
        yield _to_batch(pages, request, piece.size)


def _to_batch(pages: list[Page], request: ReadRequest, done_bytes: int) -> RawBatch:
    columns = {name: [getattr(page, name) for page in pages] for name in request.wanted(COLUMNS)}
    faults = {row: page.fault for row, page in enumerate(pages) if page.fault}
    return RawBatch(columns, np.array([page.position for page in pages], np.int64), done_bytes, faults)


def _read_page(frame: WarcFrame, memory: TaskMemory) -> Page | None:
    """The page in a frame, or None if that is a sound record of another type, such as a request."""
    try:
        headers = _parse_record(frame).headers
    except OSError:
        return Page(frame.position, fault=drop_as(html.DAMAGED))
    url, kind = headers.get("WARC-Target-URI"), headers.get("WARC-Type", "").lower()
    page = Page(frame.position, "", url and url.removeprefix("<").removesuffix(">"), headers.get("WARC-Date"))
    if frame.is_damaged or not kind:
        return page._replace(fault=drop_as(html.DAMAGED))
    try:
        return page._replace(text=_extract_text(frame, kind, memory)) if kind in PAGE_TYPES else None
    except RecordError as error:
        return page._replace(fault=error.fault)


def _parse_record(frame: WarcFrame) -> Any:
    from fastwarc.warc import WarcRecord

    if not frame.data:
        raise OSError("no record")
    return WarcRecord.from_reader(io.BytesIO(frame.data), quirks_mode=True)


def _extract_text(frame: WarcFrame, kind: str, memory: TaskMemory) -> str:
    record = _parse_record(frame)
    headers = record.headers
    if record.is_http:
        try:
            record.parse_http(auto_decode="none", quirks_mode=True)
        except OSError:
            raise skipped_page_error(html.DAMAGED) from None
        if record.http_headers.status_code != 200:
            raise skipped_page_error(html.HTTP_STATUS)
    declared = (record.http_headers if record.is_http else headers).get("Content-Type", "").lower()
    # Common Crawl has looked at the content, which a server's word often belies.
    media_type = (headers.get("WARC-Identified-Payload-Type") or declared).partition(";")[0].strip().lower()
    is_text = kind == "conversion" and media_type not in HTML_TYPES
    if media_type not in ("", "text/plain" if is_text else "", *HTML_TYPES):
        raise skipped_page_error(html.NOT_HTML)
    if len(frame.data) >= HELD_BYTES:
        raise skipped_page_error(html.TOO_LARGE)
    body, charset = _read_body(frame), declared.partition("charset=")[2].partition(";")[0].strip("\"' ")
    if is_text:
        return html.decode_page(body, charset)
    if not media_type and not LOOKS_LIKE_HTML.search(body, 0, 1024):
        raise skipped_page_error(html.NOT_HTML)
    return html.extract_main_text(body, charset, memory)


def _read_body(frame: WarcFrame) -> bytes:
    """A record's payload, up to just past the limit. Some crawlers decode it, and keep the headers that say not."""
    for decoding in ("all", "content", "transfer", "none"):
        with suppress(OSError):
            record = _parse_record(frame)
            record.parse_http(auto_decode=decoding, quirks_mode=True)
            body: bytes = record.reader.read(html.LONGEST_PAGE_BYTES + 1)
            if decoding == "all" or STARTS_WITH_TAG.match(body):
                return body
    raise skipped_page_error(html.DAMAGED)
