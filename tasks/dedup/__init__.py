"""The tasks of `dedup`. A record is known by the number of its first row.

1. `keys`: each of a dataset's `records` gets a hash of its ids, and for near duplicates the `minhash` bands of its
   `shingles`. These keys are sorted out of core. Each record also leaves one of the `sketches`.
2. `links`: records that share a key, and whose signatures roughly agree, are linked. A link only names a candidate.
3. `choose`: in the order of the rows, a record goes if the `rule` finds it to duplicate a candidate that stays.
4. `remove`: each partition is written again without the duplicates.
"""
