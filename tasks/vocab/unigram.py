"""Unigram training, with the words on disk.

The seeds are the tokens of a BPE several times as large, which needs no index of all substrings. Each step then counts
how often each piece is expected, on the workers, and drops the pieces whose loss would cost least.
"""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.tasks.common.memory import ReportProgress, TaskMemory, clear_thread_cache, thread_cached
from tokenmill.tasks.dataset.parts import Part, open_part, write_part
from tokenmill.tasks.encode.config import byte_level_to_bytes
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.vocab.bpe import vocab_after_merges
from tokenmill.tasks.vocab.rounds import RoundSpec, load_initial_vocab
from tokenmill.tasks.vocab.word_files import WordFile, read_words

LEAST_COUNT = 0.01  # so that a character which longer pieces always cover keeps a score


class Pieces(NamedTuple):
    """Each piece's bytes and expected count. The first `required` are the characters, which always stay."""

    spellings: list[bytes]
    counts: NDArray[np.float64]
    required: int

    @classmethod
    def read(cls, folder: Folder, part: Part) -> Self:
        """Read the pieces that `write` has stored."""
        with open_part(folder, part) as handle:
            table = pa.ipc.open_stream(handle).read_all()
        return cls(table["piece"].to_pylist(), table["count"].to_numpy(), int(table.schema.metadata[b"required"]))

    def write(self, folder: Folder) -> Part:
        """Store the pieces as a part."""
        columns = {"piece": pa.array(self.spellings, pa.binary()), "count": self.counts}
        batch, sink = pa.record_batch(columns, metadata={"required": str(self.required)}), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return write_part(folder, sink.getvalue().to_pybytes(), ".pieces") | {"rows": len(batch)}

    def scores(self) -> NDArray[np.float64]:
        """The logarithm of each piece's probability."""
        counts = np.maximum(self.counts, LEAST_COUNT)
        scores: NDArray[np.float64] = np.log(counts / counts.sum())
        return scores


def seed_pieces(spec: RoundSpec, _: object, memory: TaskMemory, report: ReportProgress) -> Part:
    """Write a BPE's tokens, less the special ones, as the first pieces. They are all equally likely."""
    first, special_count = load_initial_vocab(spec).tokens, len(spec.rules.first_tokens)
    tokens = vocab_after_merges(first, spec.read_merges(), None)[special_count:]
    spellings = list(map(byte_level_to_bytes if spec.as_bytes else str.encode, tokens))
    return Pieces(spellings, np.ones(len(tokens)), len(first) - special_count).write(spec.folder)


def expected_piece_counts(
    folder: Folder, part: Part, file: WordFile, memory: TaskMemory, report: ReportProgress
) -> NDArray[np.float64]:
    """Sum how often each piece is expected in a file of words. This is the E step."""
    from tokenmill.tasks.vocab.compiled.lattice import Lattice, add_expected_counts, build_lattice
    from tokenmill.tasks.vocab.compiled.word_counts import word_spans

    def load_lattice() -> Lattice:
        pieces = Pieces.read(folder, part)
        return build_lattice(pieces.spellings, pieces.scores())

    lattice = thread_cached(part["name"], load_lattice)
    expected = np.zeros(len(lattice.scores))
    for batch in read_words(folder, file, report):
        add_expected_counts(lattice, word_spans(batch), batch["count"].to_numpy(), expected)
    return expected


def prune_pieces(folder: Folder, part: Part, size: int, _: object, memory: TaskMemory, report: ReportProgress) -> Part:
    """Keep the characters, and of the other pieces those whose loss would cost the most likelihood, `size` in all."""
    from tokenmill.tasks.vocab.compiled.lattice import replacement_scores

    clear_thread_cache()
    pieces = Pieces.read(folder, part)
    scores = pieces.scores()
    losses = pieces.counts * np.maximum(scores - replacement_scores(pieces.spellings, scores), 0)
    losses[: pieces.required] = np.inf
    kept = np.sort(np.argsort(-losses, kind="stable")[: max(size, pieces.required)])
    spellings = [pieces.spellings[number] for number in kept.tolist()]
    return Pieces(spellings, pieces.counts[kept], pieces.required).write(folder)
