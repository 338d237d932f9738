"""Stage 5, shaping: from token ids to rows, with special tokens, truncation, windows, padding and emitted columns.

`columns` declares each kind of column, and the layout of a run's rows. `fit` decides how much of each text a row
holds, and `rows` makes the batches.
"""
