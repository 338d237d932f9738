"""Batches for a training loop: `load` from a dataset, and `stream` from raw text. Neither starts a cluster.

Both make **blocks** of rows in a thread, one ahead. `blocks` cuts those into batches, and `collate` pads them.
`loader` is what the two have in common, and `passes` keeps their position, also across a DataLoader's workers.
`collator` pads rows in the same way for transformers' `Trainer`.
"""
