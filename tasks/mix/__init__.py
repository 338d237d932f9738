"""Mixtures of datasets by shares of tokens.

- `mixture`: the datasets, their common columns and their shares, for `mix` and for `load`.
- `stream`: the endless order in which a lane goes through one dataset.
- `lane`: the order in which a lane takes from its streams. It is arithmetic on the manifests, and reads no row.
- `reader`: reads the rows in that order.
- `write`: the task of `mix`, which writes a range of a single lane.

The loaders of release 0.1.0 used several lanes, so their states can be read only while that order stays as it is.
"""
