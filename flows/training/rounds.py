"""Run exact merging in rounds. `tasks/vocab/rounds.py` says why that gives the result of merging all words at once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from tokenmill.flows.context import FlowContext
from tokenmill.flows.runtime.child import run_in_child, send_to_parent
from tokenmill.flows.runtime.worker import T, Task, W
from tokenmill.flows.training.checkpoints import RoundsCheckpoint
from tokenmill.flows.training.plan import TrainPlan, check_merge_fits, merging_bytes
from tokenmill.flows.training.words import plan_word_ranges, run_stage
from tokenmill.tasks.dataset.parts import Part, part_path
from tokenmill.tasks.sort import BucketRange
from tokenmill.tasks.vocab.rounds import (
    BestPairs,
    RoundResult,
    RoundSpec,
    count_pairs,
    cut_words,
    gather_fragments,
    join_best_pairs,
    merge_fragments,
    rank_pairs,
)
from tokenmill.tasks.vocab.word_files import WordFile

# How many pairs a round keeps together. They decide only how many rounds there are.
FIRST_PAIRS = 300
MOST_PAIRS = 800_000  # their table takes 34 MB in a worker
PAIRS_A_MERGE = 4  # more are of no use for the merges that are left
GROWTH, MOST_GROWTH = 5, 16  # from one round to the next, if its table was full, and if it was nearly empty


def run_in_merging_process(context: FlowContext, function: Callable[[], T], table_bytes: int, vocab_size: int) -> T:
    """Run a function that merges this many bytes of words, in a process of its own that has the memory for it."""
    check_merge_fits(context, table_bytes, vocab_size)
    context.pool.make_room_for(merging_bytes(table_bytes, vocab_size))
    context.progress.start_partition(0)

    def report(tokens: int) -> None:
        context.progress.update_partition(0, tokens - context.progress.reused_bytes, 0)

    return run_in_child("merges", context.pool.scratch, function, report)


def merge_in_rounds(
    context: FlowContext, plan: TrainPlan, spec: RoundSpec, key: str, get_words: Callable[[], list[WordFile]]
) -> RoundSpec:
    """Merge until the vocabulary is full, and return the spec with all its rounds.

    Each round is saved in the checkpoint `key`. `get_words` is called only if a round is left to do.
    """
    saved = RoundsCheckpoint.load(plan.ledger, key)
    spec = replace(spec, done_rounds=saved.merges) if saved else spec
    if saved and saved.is_finished:
        return spec
    words, is_text = get_words(), True
    fits = sum(file.size for file in words) <= plan.table_bytes
    pair_count = saved.pair_count if saved else MOST_PAIRS if fits else FIRST_PAIRS
    known, fewest = saved.vocab_size if saved else plan.trainer_config.base_size, 1
    while True:
        current = _RoundRunner(context, plan, spec, known)
        words, pairs = current.count_pairs(words, is_text=is_text)
        pair_count = min(pair_count, MOST_PAIRS, PAIRS_A_MERGE * (spec.rules.vocab_size - known) + FIRST_PAIRS)
        best = current.rank_pairs(pairs, max(pair_count, fewest))
        result, kept, cells = current.cut_and_merge(words, best, fewest)
        # A round makes nothing if each of its pairs spells a token that exists, so the next has to keep more.
        fewest = 1 if result.merges["bytes"] else 2 * kept
        pair_count = int(kept * min(GROWTH * plan.table_bytes / max(cells, 1), MOST_GROWTH)) + 1
        spec, known, is_text = replace(spec, done_rounds=(*spec.done_rounds, result.merges)), result.vocab_size, False
        RoundsCheckpoint(spec.done_rounds, known, pair_count, result.is_last).save(spec.folder, key)
        if result.is_last:
            current.remove_files(words)
            return spec


@dataclass(frozen=True)
class _RoundRunner:
    context: FlowContext
    plan: TrainPlan
    spec: RoundSpec
    known: int  # tokens before this round

    def count_pairs(self, words: list[WordFile], *, is_text: bool) -> tuple[list[WordFile], list[Part]]:
        """Apply the rounds so far to the words. Returns their new files, and the bucket files of their pairs."""
        results = self._run("Pairing", "count-pairs", partial(count_pairs, self.spec, is_text), words)
        if not is_text:
            self.remove_files(words)
        return [file for file, _ in results], [part for _, parts in results for part in parts]

    def rank_pairs(self, bucket_files: list[Part], most: int) -> BestPairs:
        most_per_byte = most / max(sum(part["weight"] for part in bucket_files), 1)
        task = partial(rank_pairs, self.spec.folder, most_per_byte)
        return join_best_pairs(self._run_on_buckets("Ranking", "rank-pairs", task, bucket_files)).top(most)

    def cut_and_merge(self, words: list[WordFile], best: BestPairs, fewest: int) -> tuple[RoundResult, int, int]:
        """Shrink the set of candidate pairs until the word fragments fit in memory, and merge those fragments.

        Returns the result, the number of pairs that were kept, and the number of cells that the fragments took.
        """
        fragments, cells = self._cut_words(words, best)
        while cells > self.plan.table_bytes and len(best.keys) > fewest:
            share = min(0.8 * self.plan.table_bytes / cells, 0.6)
            best = best.top(max(int(len(best.keys) * share), fewest))
            larger = fragments
            fragments, cells = self._cut_words(larger, best)
            self.remove_files(larger)
        merge = partial(merge_fragments, self.spec, fragments, cells, best.floor, send_to_parent)
        most_tokens = min(self.spec.most_tokens, self.spec.merge_count + self.plan.trainer_config.base_size + cells)
        unit = "candidate pieces" if self.plan.trainer_config.unigram else "tokens"
        self.context.progress.begin(self._stage_name("Merging"), self.spec.rules.vocab_size, unit, reused=self.known)
        result = run_in_merging_process(self.context, merge, cells, most_tokens)
        self.remove_files(fragments)
        return result, len(best.keys), cells

    def remove_files(self, files: Iterable[WordFile]) -> None:
        self.spec.folder.remove_all(file.name for file in files)

    def _cut_words(self, words: list[WordFile], best: BestPairs) -> tuple[list[WordFile], int]:
        folder = self.spec.folder
        folder.write(name := folder.temporary_name(), best.keys.tobytes())
        parts = self._run("Cutting", "cut", partial(cut_words, self.spec, name), words)
        folder.remove(name)
        results = self._run_on_buckets("Gathering", "gather", partial(gather_fragments, self.spec), [*chain(*parts)])
        return [file for file, _ in results], sum(cells for _, cells in results)

    def _run_on_buckets(self, stage: str, name: str, task: Task[BucketRange, T], bucket_files: list[Part]) -> list[T]:
        ranges = plan_word_ranges(self.context, self.plan, bucket_files)
        results = self._run(stage, name, task, list(ranges))
        self.spec.folder.remove_all({*map(part_path, bucket_files), *ranges.rebucketed_files()})
        return results

    def _run(self, stage: str, name: str, task: Task[W, T], partitions: Sequence[W]) -> list[T]:
        return run_stage(self.context, self._stage_name(stage), name, task, partitions)

    def _stage_name(self, stage: str) -> str:
        return f"{stage} in round {len(self.spec.done_rounds) + 1}"
