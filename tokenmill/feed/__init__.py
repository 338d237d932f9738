"""Batches for a training loop: `load` from datasets, and `stream` from raw text. Neither starts a cluster.

One sampler decides the rows of every step of `load`, by arithmetic on the manifests:

- `order`: the order of one dataset's rows, epoch after epoch, less those that have been given or are excluded.
- `shares`: how many rows each dataset gives, by a schedule of shares.
- `sampler`: the rows of each step and rank. `token_batches` is its variant for `batch_tokens`.
- `state`: what has been given, as plain data. `migrations` works that out for the states of earlier releases.
- `resume`: fits a saved state to today's data and `settings`. `timeline` numbers the steps across such changes.
- `exclude`: the records that are not to be served.

`reader` reads the planned rows, `collate` pads them, and `from_dataset` and `from_mixture` are the loaders. `from_text`
is that of `stream`, which cuts its batches from `blocks`. `loader` is what all have in common, `epoch_state` counts
their passes, and `tensors` hands their batches to PyTorch.
"""
