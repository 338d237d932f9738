"""Training a vocabulary, in three steps that each leave their result on disk.

    count     each partition's words
    select    the words that fit the table
    save      the tokenizer, after merging those words in one process

Words that do not fit are merged in `rounds`, and so are those that `extend` a tokenizer or seed a `unigram`.
`trainer_config` describes the tokenizer before training. Only the modules in `compiled` load Numba.
"""
