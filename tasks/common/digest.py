"""The hash from which the keys of receipts follow. The command's help imports this, so it needs no NumPy."""

import hashlib
import json
from collections.abc import Iterator


def stable_hash(*facts: object) -> str:
    """A stable hash of some JSON values or bytes, as 32 hexadecimal digits.

    An iterator counts as the list of its items, and is never held whole.
    """
    digest = hashlib.sha256()
    for text in _as_json(iter(facts)):
        digest.update(text.encode())
    return digest.hexdigest()[:32]


def _as_json(value: object) -> Iterator[str]:
    if not isinstance(value, Iterator):
        yield json.dumps(value, default=_as_text, sort_keys=True)
        return
    yield "["
    for number, item in enumerate(value):
        yield ", " if number else ""
        yield from _as_json(item)
    yield "]"


def _as_text(value: object) -> str:
    """A table's key may also be a UUID, a date or a decimal."""
    return value.hex() if isinstance(value, bytes) else str(value)
