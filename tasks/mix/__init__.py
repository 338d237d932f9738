"""Mixtures of datasets by shares of tokens.

- `mixture`: the datasets, their common columns and their shares, for `mix` and for `load`.
- `lane`: the order of the rows, within each dataset and among the datasets.
- `write`: the task of `mix`, which reads a range of a single lane in that order and writes it.
"""
