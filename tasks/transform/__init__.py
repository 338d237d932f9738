"""Stage 2, the transforms: filter raw batches with `--where`, change them with `--map`, and clean their text.

`kinds` says what a transform must provide, and puts them in order.
"""
