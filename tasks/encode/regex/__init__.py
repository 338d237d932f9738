"""A tokenizer's regular expressions as tables, so that a new model needs no new code. This does not load Numba.

    parse -> automaton, over the classes of characters that `charsets` gets from the reference

`steps` says which pattern a step of a tokenizer stands for. The compiled engine runs the tables, and the cutter
reads from them where a text can be cut.
"""
