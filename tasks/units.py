"""Sizes and counts as people read them."""

KB, MB, GB = 10**3, 10**6, 10**9
KiB, MiB = 2**10, 2**20


def format_bytes(size: float) -> str:
    for unit, name in ((10**12, "TB"), (GB, "GB"), (MB, "MB"), (KB, "KB")):
        if size >= unit * 0.9995:
            return f"{size / unit:.3g} {name}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
