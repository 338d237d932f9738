"""The steps that need Numba, by name. The driver sends these, so that it never loads 105 MB that it has no use for."""

from importlib import import_module
from typing import Any


class LazyFunction:
    """Like `functools.partial` for a function of this package, whose module is imported only when it is called."""

    def __init__(self, module: str, function: str, *first: Any) -> None:
        self._module, self.__name__, self._first = module, function, first

    def __call__(self, *rest: Any) -> Any:
        """Import the function, and call it with the stored arguments followed by these."""
        return getattr(import_module(f"{__package__}.{self._module}"), self.__name__)(*self._first, *rest)
