"""How much of each text fits a row, and how many rows each record gives."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bools, Ints, Tokens, TokenValues
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.shape.columns import IGNORED_LABEL, LABELS, Objective, OutputColumns, RowLayout

NOTHING_TO_TRAIN = "nothing_to_train"


class RowPlan(NamedTuple):
    """How a batch's records become rows: what each keeps, loses and gives. Each array has a value for each record."""

    kept: list[Ints]  # for each text, how many of its ids a row holds at most
    rows: Ints
    step: Ints  # by how many ids each window moves on through the last text
    cut_tokens: Ints
    skipped: dict[str, Ints]  # the records that give no row, by reason


def plan_rows(layout: RowLayout, sequences: Sequence[TokenValues], wanted: Bools) -> RowPlan:
    """Plan the rows of the wanted records."""
    lengths = [texts.tokens.lengths for texts in sequences]
    kept = [most for output in layout.outputs for most in _count_kept_tokens(layout, output, lengths)]
    if layout.joint_length:
        kept = _truncate_prompt_and_answers(kept, layout.joint_length, cuts_prompt_first=layout.truncates_prompt_first)
    over = np.sum(lengths, axis=0) - np.sum(kept, axis=0)
    step = kept[-1] - layout.stride
    # A pair has no windows if its first text leaves the second no room to move on.
    is_stuck = step < 1 if layout.overflow == "window" else layout.overflow == "drop"
    reasons = {
        "too_short": _is_too_short(layout, lengths),
        "too_long": (over > 0) & is_stuck,
        NOTHING_TO_TRAIN: _has_nothing_to_train(layout, sequences, kept),
    }
    skipped: dict[str, Ints] = {}
    for reason, is_skipped in reasons.items():
        skipped[reason] = np.flatnonzero(wanted & is_skipped)
        wanted = wanted & ~is_skipped
    over *= wanted
    if layout.overflow == "window":
        return RowPlan(kept, wanted + -(-over // np.maximum(step, 1)), step, np.zeros_like(over), skipped)
    return RowPlan(kept, wanted.astype(np.int64), np.zeros_like(over), over, skipped)


def check_something_to_train(rows: int, skipped: Mapping[str, int], settings: Settings) -> None:
    """Raise InputError if an input has given no row, and some of its records had nothing to train."""
    if rows or not skipped.get(NOTHING_TO_TRAIN):
        return
    remedy = "Check that the records have answers, with the role assistant in a conversation."
    if settings.shape.max_length:
        remedy = f"If the prompts fill --max-length, raise it or pass --truncate-side left. {remedy}"
    raise InputError(f"No record has a token to train on: {skipped[NOTHING_TO_TRAIN]:,} have none.", remedy)


def truncate_pair(first: Ints, second: Ints, usable: int) -> list[Ints]:
    """The reference's "longest first": the shorter text keeps up to half, and the other takes the rest."""
    shorter = np.minimum(np.minimum(first, second), usable // 2)
    longer = np.minimum(np.maximum(first, second), usable - shorter)
    return [np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)]


def count_common_prefix(first: Tokens, second: Tokens) -> Ints:
    """Count, for each row, the ids at the start that both sides have in common."""
    lengths = np.minimum(first.lengths, second.lengths)
    one, other = (TokenValues(tokens).sliced(np.zeros_like(lengths), lengths).tokens for tokens in (first, second))
    differences = np.append(np.flatnonzero(one.ids != other.ids), len(one.ids))
    starts = one.offsets[:-1]
    shared: Ints = np.minimum(differences[np.searchsorted(differences, starts)] - starts, lengths)
    return shared


def _count_kept_tokens(layout: RowLayout, output: OutputColumns, lengths: Sequence[Ints]) -> list[Ints]:
    first, *others = (lengths[index] for index in output.sequences)
    if not others:
        return [np.minimum(first, output.most_text_tokens)]
    if layout.overflow != "window":
        return truncate_pair(first, others[0], output.most_text_tokens)
    whole = np.minimum(first, output.most_text_tokens)  # as a question stands before each window of its context
    return [whole, np.minimum(others[0], output.most_text_tokens - whole)]


def _truncate_prompt_and_answers(kept: Sequence[Ints], most: int, *, cuts_prompt_first: bool) -> list[Ints]:
    """Shorten a prompt and its answers until it fits with each. The prompt keeps at least one token."""
    prompt, *answers = kept
    if cuts_prompt_first:
        prompt = np.minimum(prompt, np.maximum(most - np.max(answers, axis=0), 1))
    return [prompt, *(np.clip(most - prompt, 0, answer) for answer in answers)]


def _is_too_short(layout: RowLayout, lengths: Sequence[Ints]) -> Bools:
    """Like `--max-length`, `--min-length` counts the special tokens."""
    is_short = np.zeros(len(lengths[0]), np.bool_)
    for output in layout.outputs:
        is_short |= sum(lengths[index] for index in output.sequences) + output.special_token_count < output.min_length
    return is_short


def _has_nothing_to_train(layout: RowLayout, sequences: Sequence[TokenValues], kept: Sequence[Ints]) -> Bools:
    is_untrained = np.zeros(len(kept[0]), np.bool_)
    if layout.objective is Objective.PREFERENCE:
        are_equal = (kept[1] == kept[2]) & (count_common_prefix(sequences[1].tokens, sequences[2].tokens) >= kept[1])
        is_untrained = (kept[1] == 0) | (kept[2] == 0) | are_equal
    elif layout.objective is Objective.MASKED:
        [(tokens, values)] = sequences
        starts = tokens.offsets[1:] - kept[0] if layout.outputs[0].truncates_left else tokens.offsets[:-1]
        trained = np.flatnonzero(values[LABELS.kind] != IGNORED_LABEL)
        is_untrained = np.searchsorted(trained, starts) == np.searchsorted(trained, starts + kept[0])
    return is_untrained
