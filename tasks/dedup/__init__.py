"""The tasks of `dedup`. A record is known by the number of its first row.

1. `keys`: each of a dataset's `records` gets a hash of its ids, and for near duplicates the `minhash` bands of its
   `words`. These keys are sorted out of core.
2. `links`: records that share a key, and whose signatures agree, are linked.
3. `clusters`: the links join records into clusters, and all but the first of each cluster are duplicates.
4. `remove`: each partition is written again without them.
"""
