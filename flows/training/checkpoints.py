"""What training saves between its stages, so that a rerun goes on from there. Each is stored as a receipt."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from tokenmill.flows.output.ledger import Ledger
from tokenmill.flows.training.plan import TrainPlan
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.dataset.parts import Part, parts_with_suffix
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.vocab.select import WordSelection


class CheckpointKeys(NamedTuple):
    """The key of each checkpoint's receipt. The selection's leaves out the trainer, so another vocabulary reuses it."""

    selection: str
    rounds: str
    pieces: str


def checkpoint_keys(plan: TrainPlan, counted: Sequence[Receipt]) -> CheckpointKeys:
    """Hash all that decides each checkpoint of training on these counts."""
    selection = stable_hash(map(_identify_counts, counted), plan.table_bytes if plan.is_sampling else None)
    rounds, pieces = (stable_hash(selection, plan.trainer_config.digest, stage) for stage in ("rounds", "pieces"))
    return CheckpointKeys(selection, rounds, pieces)


def _identify_counts(receipt: Receipt) -> object:
    """What decides a partition's counts. Its key would change with a file's path, and its bytes with the engine."""
    if "pieces" in receipt and all(piece["span"] for piece in receipt["pieces"]):
        return receipt["context"], [(piece["range"], piece["span"]) for piece in receipt["pieces"]]
    return receipt["key"]


class SelectionCheckpoint(NamedTuple):
    """The words that are trained on. It stays with the finished output."""

    selection: WordSelection
    chars: Part  # the counts of the characters
    words: Part | None  # the kept words, if they were to be merged in memory
    receipt: Receipt

    @classmethod
    def load(cls, ledger: Ledger, key: str) -> Self | None:
        """Load the checkpoint that an earlier run has saved, if there is one."""
        if not (receipt := ledger.reusable(key)):
            return None
        [chars], words = parts_with_suffix(receipt["parts"], ".json"), parts_with_suffix(receipt["parts"], ".arrows")
        return cls(WordSelection(**receipt["counts"]), chars, words[0] if words else None, receipt)

    @classmethod
    def save(cls, folder: Folder, key: str, selection: WordSelection, chars: Part, words: Part | None) -> Self:
        """Save a new checkpoint, and return it."""
        parts = [words, chars] if words else [chars]
        return cls(selection, chars, words, write_receipt(folder, key, (), 0, counts=selection._asdict(), parts=parts))


class RoundsCheckpoint(NamedTuple):
    """The rounds of merging that are done."""

    merges: tuple[Part, ...]  # of each round
    vocab_size: int
    pair_count: int  # how many pairs the next round is to keep together
    is_finished: bool

    @classmethod
    def load(cls, ledger: Ledger, key: str) -> Self | None:
        """Load the checkpoint that an earlier run has saved, if there is one."""
        if not (receipt := ledger.reusable(key)):
            return None
        counts = receipt["counts"]
        return cls(tuple(receipt["parts"]), counts["vocab_size"], counts["pairs"], bool(counts["is_last"]))

    def save(self, folder: Folder, key: str) -> None:
        """Save the checkpoint in place of the last one."""
        counts = {"is_last": int(self.is_finished), "pairs": self.pair_count, "vocab_size": self.vocab_size}
        write_receipt(folder, key, (), 0, counts=counts, parts=self.merges)


class PiecesCheckpoint(NamedTuple):
    """A Unigram's pieces after their last pruning."""

    pieces: Part

    @classmethod
    def load(cls, ledger: Ledger, key: str) -> Self | None:
        """Load the checkpoint that an earlier run has saved, if there is one."""
        return cls(receipt["parts"][0]) if (receipt := ledger.reusable(key)) else None

    def save(self, folder: Folder, key: str) -> None:
        """Save the checkpoint in place of the last one."""
        write_receipt(folder, key, (), 0, parts=[self.pieces])
