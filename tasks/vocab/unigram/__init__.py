"""Unigram training, with the words on disk.

The seeds are the tokens of a BPE several times as large, which needs no index of all substrings. Each step then counts
how often each piece is expected, on the workers, and drops the pieces whose loss would cost least.

    pieces (the seeds) -> lattice (expect) -> steps (prune) -> lattice ...
"""
