"""Panels of horizontal bars on one scale, two abreast, as SVG."""

from collections.abc import Mapping

PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE = 420, 115, 250, 17


def bar_chart(panels: Mapping[str, Mapping[str, tuple[float, bool]]], ours: str, caption: str) -> str:
    """Each bar has a value, and is filled or hollow."""
    scale = BAR_WIDTH / max(value for bars in panels.values() for value, _ in bars.values())
    listed, top, parts = list(panels.items()), 10, []
    for pair in (listed[start : start + 2] for start in range(0, len(listed), 2)):
        for column, (title, bars) in enumerate(pair):
            left = 10 + column * PANEL_WIDTH
            parts.append(f'<text x="{left}" y="{top + 12}" font-weight="bold">{title}</text>')
            for line, (name, (value, is_filled)) in enumerate(bars.items(), 1):
                x, y, colour = left + LABEL_WIDTH, top + line * LINE, "#1f6feb" if name == ours else "#8c959f"
                paint = f'stroke="{colour}" fill="{colour if is_filled else "none"}"'
                parts.append(f'<text x="{x - 6}" y="{y + 12}" text-anchor="end">{name}</text>')
                parts.append(f'<rect x="{x}" y="{y + 2}" width="{value * scale:.1f}" height="{LINE - 5}" {paint}/>')
                parts.append(f'<text x="{x + value * scale + 5:.0f}" y="{y + 12}">{value:.0f}</text>')
        top += (max(len(bars) for _, bars in pair) + 2) * LINE
    size = f'width="{2 * PANEL_WIDTH}" height="{top + 20}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join(
        [head, f'<rect {size} fill="white"/>', *parts, f'<text x="10" y="{top + 8}">{caption}</text>', "</svg>\n"]
    )
