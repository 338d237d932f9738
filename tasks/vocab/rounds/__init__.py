"""Exact BPE on more words than memory holds.

A merge never joins across a place whose pair is now outranked by that merge. So the words can be cut at all but the
best pairs, which leaves few distinct fragments. Those merge as whole words would, down to the best pair that was cut.

    advance (apply the last round's merges, count pairs) -> best (choose pairs) -> fragments (cut) -> merge
"""
