"""Stage 5, shaping: from token ids to rows, with special tokens, truncation, windows, padding and emitted columns.

`columns` declares each kind of column, `layout` checks the settings, and `rows` makes the rows.
"""
