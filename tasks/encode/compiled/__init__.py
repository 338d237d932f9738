"""`tokenizer.json` as Numba kernels, with no Python object for a document or a token.

Each stage is one pass over a group of texts, from `Spans` to `Spans`:

    added_tokens -> normalize -> added_tokens (normalized) -> rewrite and split -> word_cache, and a model for new words

`recipe` says which tokenizers the stages cover. `stages` chains those that lead to words, for encoding and for
training alike, and `engine` adds the model. For offsets, the stages trace where each byte came from, and
`token_offsets` turns that into each token's characters. Kernels allocate nothing: the plain function beside each one
sizes its output.
"""
