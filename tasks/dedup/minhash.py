"""MinHash: two sets have the same least value under a random hash as often as their Jaccard similarity says.

It is used in two ways. The least values under 128 hashes, in bands, are the keys that bring similar texts together.
A **sample** then checks such a pair, exactly or with far more bits. It is a text's shingles in sorted order, each as
an **item** with the hash of the segment that it starts in. A text that is not divided into segments keeps only its
SAMPLE_SIZE least shingles, which is a bottom-k MinHash.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Floats, Hashes, Ints, Tokens
from tokenmill.tasks.common.hashing import splitmix64
from tokenmill.tasks.encode.compiled.kernel import HASH_MULTIPLIER, i64, inline, kernel

HASHES = 128
LEAST_RECALL = 0.9  # of the pairs at the threshold itself, the share that must have a band in common
NO_SHINGLE = np.uint32(2**32 - 1)

SAMPLE_SIZE = 1024  # a similarity of 0.7 lies seven standard errors below 0.8
# An item is its shingle and its segment, which is 0 if there are none. While it is sorted, its text's number leads.
SHINGLE_BITS, SEGMENT_BITS = 37, 16
TEXT_SHIFT = SHINGLE_BITS + SEGMENT_BITS
MOST_TEXTS = 2 ** (63 - TEXT_SHIFT)
SEGMENT_MASK = 2**SEGMENT_BITS - 1

MinHashes = NDArray[np.uint32]  # HASHES values for each text

_FACTORS = splitmix64(np.arange(HASHES), seed=1) | 1
_SHORT_FACTORS = _FACTORS.astype(np.uint32)


def update_minhashes(minima: MinHashes, sums: Hashes, shingles: Tokens) -> None:
    """Lower each text's least shingle under each hash by these shingles, and add them to its sum."""
    _lower_minima(minima, sums, shingles, _SHORT_FACTORS)


@kernel
def _lower_minima(minima: MinHashes, sums: Hashes, shingles: Tokens, factors: Ints) -> None:
    """32 bits are several times as fast as 64. The two halves take turns, so a collision in one is not enough."""
    for text in range(len(minima)):
        for at in range(shingles.offsets[text], shingles.offsets[text + 1]):
            shingle = shingles.ids[at]
            low, high = np.uint32(shingle), np.uint32(shingle >> np.uint64(32))
            sums[text] += shingle
            for number in range(HASHES):
                half = high if number & 1 else low
                minima[text, number] = min(minima[text, number], np.uint32(half * factors[number]))


@cache
def choose_band_width(threshold: float) -> int:
    """The most values that a band can have, if the bands are still to find the pairs at this similarity."""

    def recall(width: int) -> float:
        return 1 - (1 - threshold**width) ** (HASHES // width)

    return max(width for width in range(1, HASHES + 1) if recall(width) >= LEAST_RECALL)


def compute_band_keys(minima: MinHashes, threshold: float) -> Hashes:
    """For each text, a hash of each of its bands."""
    width = choose_band_width(threshold)
    bands = HASHES // width
    values, factors = minima[:, : bands * width], _FACTORS[: bands * width]
    return splitmix64(np.einsum("tbv,bv->tb", values.reshape(-1, bands, width), factors.reshape(bands, width)))


def pack_items(shingles: Tokens, segments: Hashes, first_text: int) -> Ints:
    """Make an item of each shingle of some texts, whose numbers start at `first_text`."""
    items = np.empty(len(segments), np.int64)
    _pack_items(shingles, segments, first_text, items)
    return items


@kernel
def _pack_items(shingles: Tokens, segments: Hashes, first_text: int, items: Ints) -> None:
    for text in range(len(shingles.offsets) - 1):
        for at in range(shingles.offsets[text], shingles.offsets[text + 1]):
            # Other bits than those of the bands, so that a collision which links two texts does not also pass them.
            shingle = i64(shingles.ids[at] * HASH_MULTIPLIER >> np.uint64(64 - SHINGLE_BITS))
            items[at] = (first_text + text) << TEXT_SHIFT | shingle << SEGMENT_BITS | i64(segments[at]) & SEGMENT_MASK


def sample_items(items: Ints) -> Ints:
    """Sort some texts' items in place. Return those that are not repeated and lie within their text's sample."""
    items.sort()
    return items[: _keep_samples(items)].copy()


@kernel
def _keep_samples(items: Ints) -> int:
    count = first = 0
    last = -1
    for at in range(len(items)):
        item = items[at]
        if item >> TEXT_SHIFT != last >> TEXT_SHIFT:
            first = count
        if item != last and (count - first < SAMPLE_SIZE or item & SEGMENT_MASK):
            items[count], count = item, count + 1
        last = item
    return count


def split_items_by_text(items: Ints, count: int) -> Tokens:
    """Divide sorted items among their `count` texts, and take the texts' numbers out of them."""
    return Tokens(items & 2**TEXT_SHIFT - 1, np.searchsorted(items >> TEXT_SHIFT, np.arange(count + 1)))


def estimate_jaccard(samples: Tokens, ones: Ints, others: Ints, most_shared: Ints | float) -> Floats:
    """The Jaccard similarity of pairs of samples, which are given by their numbers, less what says nothing of them.

    A shingle that both have does not count if it starts in a segment that both have, such as a system prompt. At most
    `most_shared` of the others do. So the result is never above the plain Jaccard similarity.
    """
    shared, differing = np.empty((2, len(ones)), np.int64)
    _count_overlaps(samples, ones, others, np.zeros(SEGMENT_MASK + 1, np.bool_), shared, differing)
    counted = np.minimum(shared, most_shared)
    return np.where(differing > 0, counted / np.maximum(counted + differing, 1), 1.0)


@kernel
def _count_overlaps(
    samples: Tokens, ones: Ints, others: Ints, has_segment: Ints, shared: Ints, differing: Ints
) -> None:
    for pair in range(len(ones)):
        one = samples.ids[samples.offsets[ones[pair]] : samples.offsets[ones[pair] + 1]]
        other = samples.ids[samples.offsets[others[pair]] : samples.offsets[others[pair] + 1]]
        last_known = min(_find_last_known(one), _find_last_known(other))
        for at in range(len(other)):
            has_segment[other[at] & SEGMENT_MASK] = other[at] & SEGMENT_MASK != 0
        shared[pair] = differing[pair] = left = right = 0
        while True:
            shingle = min(_get_shingle(one, left), _get_shingle(other, right))
            if shingle > last_known:
                break
            in_one = in_other = is_telling = False
            while _get_shingle(one, left) == shingle:
                in_one, is_telling, left = True, is_telling or not has_segment[one[left] & SEGMENT_MASK], left + 1
            while _get_shingle(other, right) == shingle:
                in_other, right = True, right + 1
            shared[pair] += in_other and is_telling
            differing[pair] += in_one != in_other
        for at in range(len(other)):
            has_segment[other[at] & SEGMENT_MASK] = False


@inline
def _get_shingle(sample: Ints, at: int) -> int:
    """The shingle of an item, or past the end one that is above all."""
    return i64(sample[at] >> SEGMENT_BITS) if at < len(sample) else 1 << SHINGLE_BITS


@inline
def _find_last_known(sample: Ints) -> int:
    """The greatest shingle that a sample would hold if its text had it."""
    is_partial = len(sample) == SAMPLE_SIZE and not sample[0] & SEGMENT_MASK
    return _get_shingle(sample, SAMPLE_SIZE - 1) if is_partial else (1 << SHINGLE_BITS) - 1
