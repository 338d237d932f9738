"""The tasks of `dedup`. A record is known by the number of its first row.

1. `keys`: each of a dataset's `records` gets a hash of its ids, and for near duplicates the `minhash` bands of the
   `shingles` of its `fields`. These keys are sorted out of core. Each record also leaves one of the `sketches`.
2. `links`: records that share a key are linked, and these links are sorted too.
3. `links` again: the `rule` gives a verdict on each link, from the two sketches.
4. `choose`: in the order of the rows, a record goes if it duplicates one that stays. Only this is one task.
5. `remove`: each partition is written again without the duplicates.
"""
