"""Mixtures of datasets by shares of tokens, for `mix` and for `load`.

The rows are split into a fixed number of virtual shards, called **lanes**. Ranks own lanes, so the order does not
depend on the number of ranks.

- `mixture`: the datasets, their common columns and their shares.
- `stream`: the endless order in which one lane goes through one dataset.
- `lane`: the order in which a lane takes from its streams. It is arithmetic on the manifests, and reads no row.
- `reader`: reads the rows in that order.
- `write`: the task of `mix`, which writes a range of a single lane.
"""
