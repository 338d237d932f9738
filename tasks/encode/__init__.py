"""Stage 4, encoding: from Arrow strings to token ids, equal to those of `tokenizers`.

`protocol` says what an encoder must provide, and `batch` chooses one.
"""
