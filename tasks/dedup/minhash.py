"""MinHash: two sets have the same least value under a random hash as often as their Jaccard similarity says.

The 128 least values of a text are used twice. Bands of them are the keys that bring similar texts together, and four
bits of each make the signature that rules out most false candidates before their sketches are read.
"""

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Bools, Bytes, Tokens
from tokenmill.tasks.common.hashing import splitmix64

HASHES = 128
SIGNATURE_BYTES = HASHES // 2
CHANCE_MATCH = 1 / 16  # that four bits of different values are equal
LEAST_RECALL = 0.9  # of the pairs at the threshold itself, the share that must have a band in common
NO_SHINGLE = np.uint32(2**32 - 1)

MinHashes = NDArray[np.uint32]  # HASHES values for each text

_FACTORS = splitmix64(np.arange(HASHES), seed=1) | 1


def compute_minhashes(shingles: Tokens) -> MinHashes:
    """Each text's least shingle under each hash. A text that has none gets NO_SHINGLE throughout."""
    minima = np.full((HASHES, len(shingles.lengths)), NO_SHINGLE)
    filled = np.flatnonzero(shingles.lengths)
    starts = shingles.offsets[filled]
    # 32 bits are several times as fast as 64. The two halves take turns, so a collision in one is not enough.
    halves = shingles.ids.astype(np.uint32), (shingles.ids >> 32).astype(np.uint32)
    hashed = np.empty(len(shingles.ids), np.uint32)
    for number, factor in enumerate(_FACTORS.astype(np.uint32)):
        np.multiply(halves[number % 2], factor, out=hashed)
        minima[number, filled] = np.minimum.reduceat(hashed, starts)
    return np.ascontiguousarray(minima.T)


def choose_band_width(threshold: float) -> int:
    """The most values that a band can have, if the bands are still to find the pairs at this similarity."""

    def recall(width: int) -> float:
        return 1 - (1 - threshold**width) ** (HASHES // width)

    return max(width for width in range(1, HASHES + 1) if recall(width) >= LEAST_RECALL)


def compute_band_keys(minima: MinHashes, threshold: float) -> NDArray[np.uint64]:
    """For each text, a hash of each of its bands."""
    width = choose_band_width(threshold)
    bands = HASHES // width
    terms = (minima * _FACTORS)[:, : bands * width]
    return splitmix64(terms.reshape(len(minima), bands, width).sum(axis=2))


def compute_signatures(minima: MinHashes) -> Bytes:
    """For each text, four bits of each value."""
    bits = ((minima * np.uint32(0x9E3779B1)) >> 28).astype(np.uint8)
    return (bits[:, ::2] << np.uint8(4)) | bits[:, 1::2]


def are_signatures_similar(ones: Bytes, others: Bytes, threshold: float) -> Bools:
    """For pairs of signatures, whether they put the texts' Jaccard similarity at the threshold or above."""
    differences = ones ^ others
    matches = np.count_nonzero(differences < 16, axis=1) + np.count_nonzero((differences & 15) == 0, axis=1)
    least = (threshold + (1 - threshold) * CHANCE_MATCH) * 2 * ones.shape[1]
    similar: Bools = matches >= least
    return similar
