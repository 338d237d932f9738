"""The table of renderers. A new one is one module and one line here, which also gives it a flag and a keyword.

The table names its modules, and does not import them, so that `tokenmill --help` does not have to load Arrow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from tokenmill.tasks.render.protocol import RendererModule

DEFAULT = "text"  # it is used when no other is chosen, and its flags are among the reading settings

# The key names the module and the flag, which takes a column. The value is the flag's help.
RENDERERS = {
    "ids": "A column that holds token ids already, in place of --text.",
}


def load_renderer(name: str) -> "RendererModule":
    """Import a renderer's module."""
    return cast("RendererModule", import_module(f"{__package__}.{name}"))
