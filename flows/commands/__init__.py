"""The table of the commands that write an output. Each has a module of its name here, which defines `COMMAND`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenmill.flows.command import Command

# With each one's line of help. The modules import Dask, so they are loaded only when they are needed.
COMMANDS = {
    "clean": "Filter a crawl or any other input, and write its text as a dataset.",
    "tokenize": "Tokenize files, folders, globs, URLs or a database into Parquet shards.",
    "train": "Train a BPE, a WordPiece or a Unigram on a corpus of any size.",
    "shuffle": "Put a dataset's rows in a random order.",
    "split": "Split a dataset into OUTPUT/train and others, by record.",
    "pack": "Pack a dataset's documents into rows of one length.",
    "dedup": "Remove a dataset's duplicates, and keep the first of each.",
    "mix": "Mix several datasets by shares of their tokens.",
    "export": "Write a dataset as JSON Lines, or for Megatron, OLMo-core and other trainers.",
}


def load_command(name: str) -> "Command[Any]":
    """Import the command that has this name in the table."""
    command: Command[Any] = import_module(f"{__name__}.{name}").COMMAND
    return command
