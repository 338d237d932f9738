"""Data in the caller's memory, as a record stream. Nothing is converted whole, and nothing of theirs grows."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.sources.batches import size_of
from tokenmill.tasks.sources.partition import BATCH_BYTES, BATCH_ROWS, Columns
from tokenmill.tasks.sources.request import ReadRequest
from tokenmill.tasks.sources.tables import columns_of_records, is_column, is_frame, slices_of

# The iterators that earlier calls have read from. Of those that allow no weak reference, only the last is kept.
_begun: weakref.WeakSet[Any] = weakref.WeakSet()
_last_begun: deque[Any] = deque(maxlen=1)


def accepts(data: Any) -> bool:
    """Accept everything that no other source takes, so that `read` can say why it is no input."""
    return True


def read(data: Any, request: ReadRequest) -> Iterator[Columns]:
    """The records of a frame, a series, a dict of columns or an iterable."""
    if isinstance(data, Iterator):
        _claim(data)
    if is_column(data) or is_frame(data) or isinstance(data, Mapping):
        return slices_of(data, request)
    if isinstance(data, Iterable) and not isinstance(data, bytes | set | frozenset):
        return columns_of_items(data, request)
    raise InputError(
        f"A {type(data).__name__} is no input. Pass paths, a frame, a series, a dict of columns or an iterator."
    )


def _claim(iterator: Iterator[Any]) -> None:
    """Refuse an iterator that was read before.

    A call that failed has used up its start, and a second call would silently lose those records.
    """
    if any(iterator is other for other in (*_begun, *_last_begun)):
        raise InputError("An earlier call has already read from this iterator, so its start is gone. Pass a fresh one.")
    try:
        _begun.add(iterator)
    except TypeError:
        _last_begun.append(iterator)


def columns_of_items(items: Iterable[Any], request: ReadRequest) -> Iterator[Columns]:
    """The records in some items: texts, dicts, lists of either, frames or series."""
    records: list[Mapping[str, Any]] = []
    size = 0
    for item in items:
        if type(item) not in (str, dict, list) and (is_column(item) or is_frame(item)):
            yield from [columns_of_records(records)] if records else []
            yield from slices_of(item, request)
            records, size = [], 0
            continue
        for record in item if isinstance(item, list) else [item]:
            # A copy, since a generator may fill one dict again and again.
            records.append(dict(record) if isinstance(record, Mapping) else {request.bare_column: record})
            size += size_of(record)
            if size >= BATCH_BYTES or len(records) >= BATCH_ROWS:
                yield columns_of_records(records)
                records, size = [], 0
    if records:
        yield columns_of_records(records)
