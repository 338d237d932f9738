"""The HTML pages. Each is one file that fetches nothing from elsewhere, and every value in it is escaped."""

import secrets
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tokenmill.tasks.common.units import escape_unprintable, format_bytes, format_count, format_seconds, plural


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: (
            escape_unprintable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
    )
    environment.filters |= {"bytes": format_bytes, "seconds": format_seconds, "short": format_count, "plural": plural}
    environment.filters |= {"commas": "{:,}".format, "percent": "{:.1%}".format}
    return environment


def render(page: str, **values: Any) -> str:
    """The HTML of the template named `page`, filled with these values."""
    return _environment().get_template(f"{page}.html").render(nonce=secrets.token_hex(16), **values)
