"""A tokenizer's regular expressions as tables, so that a new model needs no new code. This does not load Numba.

`parse` makes a tree of a pattern, and `automaton` the tables of that. `split_rules` says which pattern a step of a
tokenizer stands for. The compiled engine runs the tables, and the cutter reads from them where a text can be cut.
"""
