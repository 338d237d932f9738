"""Run Unigram training: start from a BPE's tokens, and re-estimate and prune them until few enough are left."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tokenmill.flows.context import FlowContext
from tokenmill.flows.runtime.bags import run_bag
from tokenmill.flows.runtime.worker import SinglePartition, Task
from tokenmill.flows.training.checkpoints import PiecesCheckpoint
from tokenmill.flows.training.plan import TrainPlan
from tokenmill.flows.training.words import run_stage
from tokenmill.tasks.dataset.parts import Part
from tokenmill.tasks.vocab.rounds import RoundSpec
from tokenmill.tasks.vocab.unigram import Pieces, expected_piece_counts, prune_pieces, seed_pieces
from tokenmill.tasks.vocab.word_files import WordFile


def train_pieces(
    context: FlowContext, plan: TrainPlan, spec: RoundSpec, key: str, get_words: Callable[[], list[WordFile]]
) -> Part:
    """Train a Unigram's pieces, and return their part. Each pruning is saved in the checkpoint `key`."""
    rules, folder = plan.trainer_config.unigram, spec.folder
    assert rules
    size = plan.trainer_config.rules.vocab_size - len(spec.rules.first_tokens)
    saved = PiecesCheckpoint.load(plan.ledger, key)
    part = saved.pieces if saved else _run_once(context, "Seeding", partial(seed_pieces, spec))
    least = max(size, Pieces.read(folder, part).required)
    if not saved:  # the seeds are all equally likely, and this gives them counts such as a pruning leaves
        part = _with_expected_counts(context, spec, part, get_words())
    while True:
        # A second step between two prunings would double the time, and changes the tokens little.
        for _ in range(rules.n_sub_iterations if part["rows"] <= least else 1):
            part = _with_expected_counts(context, spec, part, get_words())
        if part["rows"] <= least:
            return part
        smaller = max(int(part["rows"] * rules.shrinking_factor), size)
        part = _run_once(context, "Pruning", partial(prune_pieces, folder, part, smaller))
        PiecesCheckpoint(part).save(folder, key)


def _run_once(context: FlowContext, stage: str, task: Task[SinglePartition, Part]) -> Part:
    return run_stage(context, stage, stage.lower(), task, [SinglePartition(f"the {stage.lower()} of the pieces")])[0]


def _with_expected_counts(context: FlowContext, spec: RoundSpec, part: Part, words: list[WordFile]) -> Part:
    context.progress.begin(f"Weighing {part['rows']:,} pieces", sum(file.size for file in words))
    counts = np.zeros(part["rows"])
    for _, expected in run_bag(context.pool, "expect", partial(expected_piece_counts, spec.folder, part), words):
        counts += expected
    return Pieces.read(spec.folder, part)._replace(counts=counts).write(spec.folder)
