"""The merge loop, by the rules of the reference's `BpeTrainer`, with counts of 64 bits.

`tests/tasks/vocab/test_merge.py` has the same loop in twenty lines of plain Python.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bools, Bytes, Ints
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel, prefetch
from tokenmill.tasks.encode.compiled.words import WordTable, build_word_table, has_room, intern_word
from tokenmill.tasks.vocab.bpe import NO_MERGES, PAIR, REST, TOKEN, deduplicate_merges
from tokenmill.tasks.vocab.compiled.cells import (
    BORDER,
    WordCells,
    merge_cells,
    next_token_cell,
    previous_token_cell,
    word_count_at,
)
from tokenmill.tasks.vocab.compiled.pair_table import (
    AHEAD,
    COUNT,
    EMPTY,
    FLOOR_COUNT,
    KEY,
    LEFT,
    PAIRS,
    RIGHT,
    START,
    STOP,
    WEIGHT,
    NeighbourTally,
    PairTable,
    clear_tally,
    empty_pair_table,
    empty_tally,
    find_pair_slot,
    hash_to_slot,
    index_token_pairs,
    pair_outranks,
    pop_best_pair,
    push_pair,
    refill_pair_table,
    tallied_pair_key,
    tally_pair,
)
from tokenmill.tasks.vocab.trainer_config import BpeRules

STEP_MERGES = 500  # between reports of progress
PAIRS_A_TOKEN, LEAST_PAIRS = 5, 100_000
SPELLING_BYTES_A_TOKEN, LEAST_SPELLING_BYTES = 100, 30 * MB
GO_ON, REFILL, FINISHED, TOO_LONG = range(4)
MERGE_ON, END_ROUND, PASS_OVER = range(3)


class Vocabulary(NamedTuple):
    """The tokens so far: their spellings, which of them have stood in the cells, and the continuing prefix."""

    spellings: WordTable
    in_cells: Bools
    prefix: Bytes


class RoundBounds(NamedTuple):
    """The limits of merging in one round, whose cells hold only fragments of the words."""

    earlier: Ints  # the merges so far
    floor: tuple[int, int]  # the count and the key of the best pair at which the words were cut
    only_new_tokens: bool = False  # a pair that spells a token which exists is passed over


class _StopRule(NamedTuple):
    least_count: int
    floor_count: int
    floor_key: int
    if_known: int  # what to do about a pair that spells a token which exists


class MergeResult(NamedTuple):
    """The tokens in the order of their ids, and the merges that were made, with a row for each."""

    tokens: list[str]
    made: Ints


def train_merges(
    cells: WordCells,
    first: list[str],
    rules: BpeRules,
    unit: int,
    report: Callable[[int], None],
    most_pairs: int = 0,
    within: RoundBounds | None = None,
) -> MergeResult:
    """Merge the most frequent pair again and again, until the vocabulary is full or no pair qualifies.

    `first` is the vocabulary so far, and `unit` what one occurrence counts. `most_pairs` affects only the speed.
    """
    most = len(first) + max(min(rules.vocab_size - len(first), len(cells.ids)), 0)
    tokens, known = _build_vocabulary(first, most, rules.continuing_subword_prefix or ""), len(first)
    longest = BORDER if rules.max_token_length is None else min(rules.max_token_length, BORDER)
    most_pairs = most_pairs or max(min(PAIRS_A_TOKEN * most, 2 * len(cells.ids)), LEAST_PAIRS)
    table = empty_pair_table(most_pairs, 2 * len(cells.ids))
    tally, step = empty_tally(most, longest), np.empty((STEP_MERGES, 3), np.int64)
    earlier, floor, only_new_tokens = within or RoundBounds(NO_MERGES, (0, 0))
    if_known = PASS_OVER if only_new_tokens else END_ROUND if within else MERGE_ON
    stop, made = _StopRule(rules.min_frequency * unit, *floor, if_known), [earlier]
    _mark_tokens_in_cells(cells.ids, tokens.in_cells)
    status = REFILL
    while known < most and status != FINISHED:
        if status == REFILL:
            refill_pair_table(table, cells, tally, known)
            final = deduplicate_merges(np.concatenate(made))
            _restore_merged_counts(table, final[:, PAIR].copy(), final[:, REST].copy())
        status, count, known = _merge(cells, table, tally, tokens, known, most, stop, step)
        if status == TOO_LONG:
            raise InputError("The tokens have grown to thousands of characters.", "Limit them with --max-token-length.")
        made.append(step[:count].copy())
        report(known)
    text = tokens.spellings.text[: tokens.spellings.offsets[known]].tobytes()
    bounds = pairwise(tokens.spellings.offsets[: known + 1].tolist())
    return MergeResult([text[start:end].decode() for start, end in bounds], np.concatenate(made)[len(earlier) :])


def _build_vocabulary(first: list[str], most: int, prefix: str) -> Vocabulary:
    room = max(SPELLING_BYTES_A_TOKEN * most, LEAST_SPELLING_BYTES)
    spellings = build_word_table([token.encode() for token in first], most - len(first), room)
    return Vocabulary(spellings, np.zeros(most, np.bool_), np.frombuffer(bytearray(prefix.encode()), np.uint8))


@kernel
def _mark_tokens_in_cells(ids: Ints, in_cells: Bools) -> None:
    for token in ids:
        if 0 <= token < BORDER:
            in_cells[token] = True


@kernel
def _restore_merged_counts(table: PairTable, keys: Ints, rests: Ints) -> None:
    """Add the counts that merged pairs had left. The reference never clears those, so such a pair merges at once."""
    for number in range(len(keys)):
        slot = find_pair_slot(table, keys[number])
        if table.slots[slot, KEY] != EMPTY and table.heap.size[0] < len(table.heap.entries) // 2:
            table.slots[slot, COUNT] += rests[number]
            push_pair(table.heap, table.slots[slot, COUNT], keys[number])
            table.state[PAIRS] += 1


@kernel
def _merge(
    cells: WordCells,
    table: PairTable,
    tally: NeighbourTally,
    tokens: Vocabulary,
    known: int,
    most: int,
    stop: _StopRule,
    made: Ints,
) -> tuple[int, int, int]:
    """Merge until `made` is full or it must stop. Returns what to do next, its length, and the token count."""
    count = 0
    while count < len(made) and known < most:
        slot = pop_best_pair(table)
        if slot == EMPTY:
            return REFILL if table.state[FLOOR_COUNT] >= max(stop.least_count, 1) else FINISHED, count, known
        key, best = i64(table.slots[slot, KEY]), table.slots[slot, COUNT]
        if best < stop.least_count or not pair_outranks(best, key, stop.floor_count, stop.floor_key):
            return FINISHED, count, known
        left, right = key >> 32, key & 0xFFFFFFFF
        token = _add_merged_token(tokens, known, left, right)
        if token == EMPTY:
            return TOO_LONG, count, known
        is_new = token == known
        if not is_new and stop.if_known == PASS_OVER:
            continue
        known += is_new
        places = table.places[table.slots[slot, START] : table.slots[slot, STOP]]
        places = places[: _merge_occurrences(cells, places, left, right, token, table, tally)]
        made[count, PAIR], made[count, TOKEN], made[count, REST] = key, token, table.slots[slot, COUNT]
        table.slots[slot, COUNT], count = 0, count + 1
        if not is_new and stop.if_known == END_ROUND:  # its old pairs gain, and the words may have been cut at those
            return FINISHED, count, known
        # Affixes can spell a token in a second way, and then its old pairs gain.
        was_in_cells, tokens.in_cells[token] = tokens.in_cells[token], True
        if was_in_cells or not index_token_pairs(token, places, True, cells, table, tally):
            return REFILL, count, known
    return GO_ON, count, known


@inline
def _add_merged_token(tokens: Vocabulary, known: int, left: int, right: int) -> int:
    """The id of the two tokens as one, which is `known` if it is new. EMPTY if there is no room to spell it."""
    text, offsets, prefix = tokens.spellings.text, tokens.spellings.offsets, tokens.prefix
    first, second = text[offsets[left] : offsets[left + 1]], text[offsets[right] : offsets[right + 1]]
    same = 0
    while same < min(len(prefix), len(second)) and second[same] == prefix[same]:
        same += 1
    second, start = second[same if same == len(prefix) else 0 :], i64(offsets[known])
    if not has_room(tokens.spellings, known, 1, len(first) + len(second)):
        return EMPTY
    for at in range(len(first) + len(second)):
        text[start + at] = first[at] if at < len(first) else second[at - len(first)]
    return intern_word(tokens.spellings, known, text, start, len(first) + len(second))


@inline
def _merge_occurrences(
    cells: WordCells, places: Ints, left: int, right: int, token: int, table: PairTable, tally: NeighbourTally
) -> int:
    """Merge from left to right, and lower the counts of the pairs that this breaks. `places` keeps those merged."""
    ids, merged, touched, last_end = cells.ids, 0, 0, 0
    for number in range(len(places)):
        prefetch(ids, places[min(number + AHEAD, len(places) - 1)])
        at = i64(places[number])
        middle = next_token_cell(ids, at)
        if ids[at] != left or ids[middle] != right:
            continue
        end, count = next_token_cell(ids, middle), word_count_at(cells, at)
        # Between two merges that touch, the first has already taken the pair off.
        if at != last_end and ids[previous_token_cell(ids, at)] != BORDER:
            touched = tally_pair(tally, touched, 2 * i64(ids[previous_token_cell(ids, at)]) + LEFT, count)
        if ids[end] != BORDER:
            touched = tally_pair(tally, touched, 2 * i64(ids[end]) + RIGHT, count)
        merge_cells(ids, at, middle, end, token)
        places[merged], merged, last_end = at, merged + 1, end
    for row in tally.touched[:touched]:
        prefetch(table.slots, 4 * hash_to_slot(table, tallied_pair_key(row, left, right)))
    for row in tally.touched[:touched]:
        slot = find_pair_slot(table, tallied_pair_key(row, left, right))
        if table.slots[slot, KEY] != EMPTY:
            table.slots[slot, COUNT] -= tally.rows[row, WEIGHT]
    clear_tally(tally, touched)
    return merged
