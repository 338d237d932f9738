"""`tokenizer.json` as Numba kernels, with no Python object for a document or a token.

Each stage is one pass over a group of texts, from `Spans` to `Spans`:

    added -> normalize -> added (normalized) -> split -> word_cache, and bpe or wordpiece for new words

`recipe` says which tokenizers the stages cover, and `engine` chains them. Kernels allocate nothing: the plain
function beside each one sizes its output.
"""
