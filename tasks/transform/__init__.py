"""Stage 2, the transforms: filter raw batches with `--where`, and change them with the user's `--map` functions.

`protocol` says what a transform must provide, and `kinds` puts them in order.
"""
