"""Exact BPE on more words than memory holds.

A merge never joins across a place whose pair is now outranked by that merge. So the words can be cut at all but the
best pairs, which leaves few distinct pieces. Those merge as the whole words would, down to the best pair that was cut.

    advance (apply the last round's merges, count pairs) -> best (choose pairs) -> pieces (cut) -> merging -> advance
"""
