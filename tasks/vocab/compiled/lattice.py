"""All the ways to spell a word in pieces: how often each piece is expected, and what stands in for one that goes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bytes, Floats, Ints
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel
from tokenmill.tasks.encode.compiled.spans import Spans, spans_from_bytes
from tokenmill.tasks.encode.compiled.trie import MISSING, Trie, build_trie, get_trie_child, get_trie_value

# A longer word is taken in stretches. It has at most 2**512 paths, which a float can count.
STRETCH_BYTES = 512
PRECISION = 2**12  # Each count is a multiple of one over this, so that sums are exact however the words are grouped.
SKIPPED_SCORE = -100.0  # of a byte that no piece covers
START, END, PIECE = range(3)  # of an edge


class Lattice(NamedTuple):
    """The pieces, and scratch space for one word. An **edge** is a piece at a place in the word."""

    trie: Trie
    scores: Floats
    edges: Ints  # in the order of their starts
    weights: Floats  # by edge
    best: Floats  # by place: the score of the best path to it
    forward: Floats
    backward: Floats


def build_lattice(spellings: Sequence[bytes], scores: Floats) -> Lattice:
    """Build the lattice for pieces with these spellings and log probabilities."""
    trie = build_trie({spelling: number for number, spelling in enumerate(spellings)})
    places = STRETCH_BYTES + 1
    edges, weights = np.empty((places**2 // 2, 3), np.int32), np.empty(places**2 // 2)
    best, forward, backward = np.empty((3, places))
    return Lattice(trie, scores, edges, weights, best, forward, backward)


def add_expected_counts(lattice: Lattice, words: Spans, counts: Ints, expected: Floats) -> None:
    """Add how often each piece is expected in these words."""
    _add_expected_counts(lattice, words, counts.astype(np.float64), expected)


def replacement_scores(spellings: Sequence[bytes], scores: Floats) -> Floats:
    """For each piece, the score of the best way to spell it without itself."""
    replaced = np.empty(len(spellings))
    _score_without_each_piece(build_lattice(spellings, scores), spans_from_bytes(spellings), replaced)
    return replaced


@kernel
def _add_expected_counts(lattice: Lattice, words: Spans, counts: Floats, expected: Floats) -> None:
    for word in range(len(counts)):
        for start in range(words.starts[word], words.ends[word], STRETCH_BYTES):
            text = words.text[start : min(start + STRETCH_BYTES, words.ends[word])]
            _add_paths(lattice, _find_edges(lattice, text, MISSING), len(text), counts[word], expected)


@kernel
def _score_without_each_piece(lattice: Lattice, pieces: Spans, scores: Floats) -> None:
    for piece in range(len(scores)):
        text = pieces.text[pieces.starts[piece] : min(pieces.starts[piece] + STRETCH_BYTES, pieces.ends[piece])]
        _find_edges(lattice, text, piece)
        scores[piece] = lattice.best[len(text)]


@inline
def _find_edges(lattice: Lattice, text: Bytes, left_out: int) -> int:
    """List the edges, find the best path to each place, and return how many edges there are."""
    for place in range(len(text) + 1):
        lattice.best[place] = -np.inf if place else 0.0
    count = 0
    for start in range(len(text)):
        if lattice.best[start] == -np.inf:  # within a character
            continue
        node, before = 0, count
        for end in range(start + 1, len(text) + 1):
            node = get_trie_child(lattice.trie, node, text[end - 1])
            if node == MISSING:
                break
            piece = get_trie_value(lattice.trie, node)
            if piece != MISSING and piece != left_out:
                count = _add_edge(lattice, count, start, end, piece, lattice.scores[piece])
        if count == before:
            count = _add_edge(lattice, count, start, start + 1, MISSING, SKIPPED_SCORE)
    return count


@inline
def _add_edge(lattice: Lattice, count: int, start: int, end: int, piece: int, score: float) -> int:
    lattice.edges[count, START], lattice.edges[count, END], lattice.edges[count, PIECE] = start, end, piece
    lattice.weights[count] = lattice.best[start] + score
    lattice.best[end] = max(lattice.best[end], lattice.weights[count])
    return count + 1


@inline
def _add_paths(lattice: Lattice, edge_count: int, size: int, count: float, expected: Floats) -> None:
    """Forward and backward. Probabilities are relative to the best path's, so they need no logarithms."""
    edges, weights, forward, backward = lattice.edges, lattice.weights, lattice.forward, lattice.backward
    for place in range(size + 1):
        forward[place], backward[place] = place == 0, place == size
    for edge in range(edge_count):
        start, end = i64(edges[edge, START]), i64(edges[edge, END])
        weights[edge] = np.exp(weights[edge] - lattice.best[end])
        forward[end] += forward[start] * weights[edge]
    scale = count / forward[size]
    for edge in range(edge_count - 1, -1, -1):
        start, onward = i64(edges[edge, START]), weights[edge] * backward[edges[edge, END]]
        backward[start] += onward
        if edges[edge, PIECE] != MISSING:
            expected[edges[edge, PIECE]] += np.rint(scale * forward[start] * onward * PRECISION) / PRECISION
