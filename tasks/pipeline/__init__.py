"""The six stages, chained. `tokenize`, `train`, `stream`, `read` and dry runs are all built from these parts.

source      what the user passed as input, checked and ready to be planned into partitions
spec        what to do with each record, worked out from the settings
tokenizer   the tokenizer and its chat template, checked against the settings
layout      the shape of the rows, worked out from the settings
prescan     the passes that must come before the first row is written
reader      stages 1 to 3: a partition's records, read, transformed and rendered
rows        stages 4 and 5: those records, encoded and shaped into rows
dropped     the funnel, and the records for `--dropped`
provenance  what a receipt says of the files that its partition read
"""
