"""Sizes, counts and text as people read them."""

import re

KB, MB, GB = 10**3, 10**6, 10**9
KiB, MiB = 2**10, 2**20

UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def format_bytes(size: float) -> str:
    """A size in decimal units, to three digits, such as "1.23 GB"."""
    for unit, name in ((10**12, "TB"), (GB, "GB"), (MB, "MB"), (KB, "KB")):
        if size >= unit * 0.9995:
            return f"{size / unit:.3g} {name}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    """A duration such as "45 s", "12 min" or "2 h 5 min"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def plural(count: int, noun: str) -> str:
    """A count with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_count(count: float) -> str:
    """A count to three digits, such as "1.23M"."""
    for unit, name in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K")):
        if count >= unit * 0.9995:
            return f"{count / unit:.3g}{name}"
    return f"{count:.0f}"


def escape_unprintable(text: str) -> str:
    """The text with JSON's escapes for the characters that could drive a terminal, or reorder the text around them."""
    return UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
