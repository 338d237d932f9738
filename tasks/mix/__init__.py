"""Mixtures of datasets by shares of tokens, for `mix` and for `load`.

The rows are dealt into a fixed number of **lanes**, and ranks own lanes, so the order does not depend on the ranks.

- `shares`: which share of the tokens each dataset gets.
- `mixture`: the datasets, and the columns that they have in common.
- `stream`: the endless order in which one lane goes through one dataset.
- `lane`: the order in which a lane takes from its streams. It is arithmetic on the manifests, and reads no row.
- `reader`: reads the rows in that order.
- `write`: the task of `mix`, which writes a stretch of a single lane.
"""
