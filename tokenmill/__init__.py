"""Tokenize a corpus of any size to Parquet, inside a memory ceiling, with the same ids as Hugging Face.

    data = tokenmill.tokenize("corpus/", tokenizer="openai-community/gpt2", output="out", memory="2GB")
    data = tokenmill.open("out")

The names here are the whole public API. Each is imported when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenmill.api.derive import dedup, export, mix, pack, shuffle, split
    from tokenmill.api.load import load, stream
    from tokenmill.api.text import clean, compare, read, tokenize, train
    from tokenmill.dataset import Dataset, open
    from tokenmill.encoder import Encoder
    from tokenmill.job import run
    from tokenmill.tasks.common.errors import InputError, TokenmillError
    from tokenmill.tasks.sources.sql.query import sql
    from tokenmill.trainer import Trainer, TrainerMixin

__all__ = [
    "Dataset",
    "Encoder",
    "InputError",
    "TokenmillError",
    "Trainer",
    "TrainerMixin",
    "clean",
    "compare",
    "dedup",
    "export",
    "load",
    "mix",
    "open",
    "pack",
    "read",
    "run",
    "shuffle",
    "split",
    "sql",
    "stream",
    "tokenize",
    "train",
]

_HOMES = {
    **dict.fromkeys(("clean", "tokenize", "train", "read", "compare"), "api.text"),
    **dict.fromkeys(("shuffle", "split", "pack", "dedup", "mix", "export"), "api.derive"),
    **dict.fromkeys(("Dataset", "open"), "dataset"),
    **dict.fromkeys(("InputError", "TokenmillError"), "tasks.common.errors"),
    "run": "job",
    "Encoder": "encoder",
    "sql": "tasks.sources.sql.query",
    **dict.fromkeys(("load", "stream"), "api.load"),
    **dict.fromkeys(("Trainer", "TrainerMixin"), "trainer"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("tokenmill")
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    return getattr(import_module(f"tokenmill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
